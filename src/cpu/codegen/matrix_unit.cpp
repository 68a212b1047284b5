#include "cpu/codegen/matrix_unit.h"

#include <llvm/IR/IntrinsicsX86.h>
#include <llvm/IR/Module.h>

#include <bit>

namespace quickmatch::cpu {
namespace {

using llvm::Value;

constexpr int kSide = 16;  // of a tile register, in rows and in words
constexpr int kWordBytes = kWordBits / 8;

}  // namespace

// Where one step finds its words of each row and column.
struct MatrixUnit::Operands {
  std::array<Value*, 2> halves;  // of the strip
  Value* row_stride;
  Value* word_stride;  // of the columns
  Carried columns;     // an address for each vector of them
};

MatrixUnit::MatrixUnit(const Nest& nest, const Target& target, llvm::IRBuilder<>& builder,
                       Evaluator& evaluator, RowLoop& rows)
    : nest_(nest),
      builder_(builder),
      evaluator_(evaluator),
      rows_(rows),
      step_(builder, target, nest.schedule.dot),
      matmul_(match_matmul(nest, nest.vector_axis())),
      first_reduced_(nest.rank() - std::popcount(nest.axes_with(Role::Reduce))),
      word_loop_(nest.rank() - 2),
      height_(nest.schedule.rows / 2),
      words_(nest.schedule.words_per_step) {}

Value* MatrixUnit::step_count() {
  const auto extent = [&](int axis) {
    return builder_.CreateSub(evaluator_.end(axis), evaluator_.begin(axis));
  };
  Value* count = evaluator_.divide_up(extent(word_loop_), number(words_));
  for (int axis = first_reduced_; axis < word_loop_; ++axis) {
    count = builder_.CreateMul(count, extent(axis));
  }
  return count;
}

void MatrixUnit::multiply(const Scope& scope, Value* first_row, Value* results,
                          AfterDot after_dot) {
  const bool is_emulated = nest_.schedule.dot.is_emulated;
  const int half_bytes = height_ * 2 * kSide * kWordBytes;
  Value* emulated_sums = nullptr;
  Carried carried;
  if (is_emulated) {
    emulated_sums = evaluator_.stack_slots(builder_.getInt8Ty(), 2 * half_bytes);
    builder_.CreateMemSet(emulated_sums, builder_.getInt8(0), 2 * half_bytes, llvm::Align(1));
  } else {
    for (int tile = 0; tile < 4; ++tile) {
      carried.push_back(on_tile(llvm::Intrinsic::x86_tilezero_internal, height_, kSide, {}));
    }
  }

  // Each strip prefetches its share of the same panel in the next run of columns.
  Value* bytes_per_step = nullptr;
  if (nest_.schedule.prefetches) {
    Scope ahead = scope;
    evaluator_.advance(ahead, nest_.vector_axis(), evaluator_.word(FrameLayout::column_run()));
    for (int axis = first_reduced_; axis <= word_loop_; ++axis) {
      evaluator_.advance(ahead, axis, evaluator_.begin(axis));
    }
    bytes_per_step = builder_.CreateMul(
        evaluator_.divide_up(number(2 * words_), rows_.strip_count()), number(kCacheLine));
    Value* share = builder_.CreateMul(bytes_per_step, step_count());
    carried.push_back(builder_.CreatePtrAdd(ahead.addresses[matmul_.panel][0],
                                            builder_.CreateMul(share, rows_.strip_of(first_row))));
  }

  Scope strip = rows_.at(scope, first_row, 1);
  Value* has_two_halves = builder_.CreateICmpSGT(rows_.rows_in_strip(first_row), number(height_));
  Value* middle = builder_.CreateSelect(has_two_halves,
                                        builder_.CreateAdd(first_row, number(height_)), first_row);
  strip.addresses[matmul_.broadcast].push_back(
      rows_.at(scope, middle, 1).addresses[matmul_.broadcast][0]);
  each_step(strip, first_reduced_, carried, [&](const Operands& operands) {
    if (is_emulated) {
      emulate(operands, emulated_sums);
      for (int dot = 0; dot < kDotsPerStep; ++dot) after_dot(dot);
    } else {
      multiply_tiles(operands, carried, after_dot);
    }
    if (bytes_per_step != nullptr) {
      emit_loop(builder_, number(0), bytes_per_step, kCacheLine, [&](Value* offset) {
        evaluator_.prefetch(builder_.CreatePtrAdd(carried.back(), offset), false, 2);
      });
      carried.back() = builder_.CreatePtrAdd(carried.back(), bytes_per_step);
    }
  });

  if (is_emulated) {
    builder_.CreateMemCpy(results, llvm::Align(1), emulated_sums, llvm::Align(1), 2 * half_bytes);
    return;
  }
  for (int tile = 0; tile < 4; ++tile) {
    const int offset = tile / 2 * half_bytes + tile % 2 * kSide * kWordBytes;
    on_tile(llvm::Intrinsic::x86_tilestored64_internal, height_, kSide,
            {builder_.CreatePtrAdd(results, number(offset)), number(2 * kSide * kWordBytes),
             carried[tile]});
  }
}

Value* MatrixUnit::on_tile(llvm::Intrinsic::ID intrinsic, int rows, int words,
                           llvm::ArrayRef<Value*> operands) {
  llvm::SmallVector<Value*, 5> all = {builder_.getInt16(rows),
                                      builder_.getInt16(words * kWordBytes)};
  all.append(operands.begin(), operands.end());
  return builder_.CreateIntrinsic(intrinsic, {}, all);
}

void MatrixUnit::each_step(const Scope& scope, int axis, Carried& carried,
                           llvm::function_ref<void(const Operands&)> body) {
  const auto visit = [&](Value* coordinate) {
    Scope inner = scope;
    evaluator_.advance(inner, axis, coordinate);
    if (axis < word_loop_) return each_step(inner, axis + 1, carried, body);
    body(operands_at(inner, builder_.CreateSub(evaluator_.end(axis), coordinate)));
  };
  emit_loop(builder_, evaluator_.begin(axis), evaluator_.end(axis), axis == word_loop_ ? words_ : 1,
            visit, &carried);
}

MatrixUnit::Operands MatrixUnit::operands_at(const Scope& scope, Value* words_left) {
  const int row_axis = std::bit_width(nest_.axes_with(Loop::Row)) - 1;
  Carried values = {scope.addresses[matmul_.broadcast][0], scope.addresses[matmul_.broadcast][1],
                    evaluator_.stride(matmul_.broadcast, row_axis),
                    evaluator_.stride(matmul_.panel, word_loop_)};
  for (int column = 0; column < 2 * kSide; column += nest_.schedule.lanes) {
    values.push_back(evaluator_.column_address(scope.addresses[matmul_.panel][0], matmul_.panel,
                                               number(column)));
  }
  const auto operands = [&] {
    return Operands{
        {values[0], values[1]}, values[2], values[3], Carried(llvm::drop_begin(values, 4))};
  };
  if (words_ < kSide) return operands();  // a shorter step divides the sum
  emit_if(
      builder_, builder_.CreateICmpSLT(words_left, number(kSide)), values,
      [&] {
        const Operands padded = pad_with_zeros(operands(), words_left);
        values = {padded.halves[0], padded.halves[1], padded.row_stride, padded.word_stride};
        values.append(padded.columns);
      },
      true);
  return operands();
}

// The last step of a sum that is not a multiple of 16 words works on copies.
MatrixUnit::Operands MatrixUnit::pad_with_zeros(const Operands& operands, Value* words_left) {
  const int lanes = nest_.schedule.lanes;
  llvm::Type* row_type = evaluator_.memory_type(DType::U32, kSide);
  Operands padded{{}, number(kSide * kWordBytes), number(lanes * kWordBytes)};
  const auto copy = [&](llvm::Type* type, Value* is_inside, Value* from, Value* to, Value* index) {
    Value* words = builder_.CreateAlignedLoad(type, from, llvm::Align(1));
    builder_.CreateStore(
        builder_.CreateSelect(is_inside, words, llvm::Constant::getNullValue(type)),
        builder_.CreateGEP(type, to, index));
  };
  Value* is_live = evaluator_.live_lanes(words_left, kSide);
  for (const int half : {0, 1}) {
    padded.halves[half] = evaluator_.stack_slots(row_type, height_);
    emit_loop(builder_, number(0), number(height_), 1, [&](Value* row) {
      copy(row_type, is_live,
           builder_.CreatePtrAdd(operands.halves[half],
                                 builder_.CreateMul(row, operands.row_stride)),
           padded.halves[half], row);
    });
  }
  llvm::Type* vector_type = evaluator_.memory_type(DType::U32, lanes);
  for (Value* columns : operands.columns) {
    Value* to = padded.columns.emplace_back(evaluator_.stack_slots(vector_type, kSide));
    emit_loop(builder_, number(0), number(kSide), 1, [&](Value* word) {
      Value* source = evaluator_.min(word, builder_.CreateSub(words_left, number(1)));
      copy(vector_type, builder_.CreateICmpSLT(word, words_left),
           builder_.CreatePtrAdd(columns, builder_.CreateMul(source, operands.word_stride)), to,
           word);
    });
  }
  return padded;
}

// Each operand is loaded just before its first use, so that eight tile registers suffice. The
// columns are loaded as a stream, which keeps them from evicting the strip's rows from L1.
void MatrixUnit::multiply_tiles(const Operands& operands, Carried& sums, AfterDot after_dot) {
  llvm::Type* tile = sums[0]->getType();
  llvm::Type* size = builder_.getInt16Ty();
  const llvm::FunctionCallee dot = builder_.GetInsertBlock()->getModule()->getOrInsertFunction(
      nest_.schedule.dot->intrinsic, tile, size, size, size, tile, tile, tile);
  std::array<Value*, 2> columns{};
  for (int row = 0; row < 2; ++row) {
    Value* rows = on_tile(llvm::Intrinsic::x86_tileloadd64_internal, height_, words_,
                          {operands.halves[row], operands.row_stride});
    for (int column = 0; column < 2; ++column) {
      if (row == 0) {
        columns[column] = on_tile(llvm::Intrinsic::x86_tileloaddt164_internal, words_, kSide,
                                  {operands.columns[column], operands.word_stride});
      }
      Value*& sum = sums[2 * row + column];
      sum = builder_.CreateCall(
          dot, {builder_.getInt16(height_), builder_.getInt16(kSide * kWordBytes),
                builder_.getInt16(words_ * kWordBytes), sum, rows, columns[column]});
      after_dot(2 * row + column);
    }
  }
}

void MatrixUnit::emulate(const Operands& operands, Value* sums) {
  const int lanes = nest_.schedule.lanes;
  llvm::Type* word_type = builder_.getInt32Ty();
  llvm::Type* sum_type = evaluator_.memory_type(accumulator_of(nest_.schedule.dot->a), lanes);
  const auto load = [&](llvm::Type* type, Value* address) {
    return builder_.CreateAlignedLoad(type, address, llvm::Align(1));
  };
  emit_loop(builder_, number(0), number(2 * height_), 1, [&](Value* row) {
    Value* half = builder_.CreateSelect(builder_.CreateICmpSLT(row, number(height_)),
                                        operands.halves[0], operands.halves[1]);
    Value* words = builder_.CreatePtrAdd(
        half, builder_.CreateMul(builder_.CreateURem(row, number(height_)), operands.row_stride));
    Value* row_sums =
        builder_.CreateGEP(word_type, sums, builder_.CreateMul(row, number(2 * kSide)));
    emit_loop(builder_, number(0), number(words_), 1, [&](Value* word) {
      Value* a = builder_.CreateVectorSplat(
          lanes, load(word_type, builder_.CreateGEP(word_type, words, word)));
      for (const auto& [vector, columns] : llvm::enumerate(operands.columns)) {
        Value* b =
            load(evaluator_.memory_type(DType::U32, lanes),
                 builder_.CreatePtrAdd(columns, builder_.CreateMul(word, operands.word_stride)));
        Value* place = builder_.CreateConstGEP1_64(sum_type, row_sums, vector);
        builder_.CreateAlignedStore(step_.expansion(load(sum_type, place), a, b), place,
                                    llvm::Align(1));
      }
    });
  });
}

}  // namespace quickmatch::cpu
