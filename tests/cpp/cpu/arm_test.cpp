// The code for Arm's dot instructions, run under qemu-user.
//
// The runtime lays out memory and walks the tiles here, with stand-ins that note each call. An Arm
// program that holds a copy of that memory then makes the same calls, and prints the result.
#include <gtest/gtest.h>
#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/InlineAsm.h>
#include <llvm/IR/Module.h>
#include <llvm/Support/FileSystem.h>
#include <llvm/Support/TargetSelect.h>
#include <sys/mman.h>

#include <cstring>
#include <filesystem>
#include <fstream>

#include "cpu/codegen/emitter.h"
#include "cpu/jit/code_generator.h"
#include "cpu/pipeline.h"
#include "cpu/runtime/parallel_region.h"
#include "harness/narrow_cases.h"
#include "support/rounding.h"

namespace quickmatch::testing {
namespace {

// Memory at the same address in both processes. Sanitizers leave this range to the program.
class Image {
 public:
  static constexpr int64_t kAddress = 0x20000000;
  static constexpr int64_t kBytes = 16 << 20;

  Image()
      : start_(static_cast<char*>(mmap(reinterpret_cast<void*>(kAddress), kBytes,
                                       PROT_READ | PROT_WRITE,
                                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0))) {
    require(start_ != MAP_FAILED, "cannot map the image");
  }
  ~Image() { munmap(start_, kBytes); }
  Image(const Image&) = delete;
  Image& operator=(const Image&) = delete;

  char* add(int64_t bytes, const void* data = nullptr) {
    char* const place = start_ + std::exchange(used_, used_ + round_up(bytes + kReadSlack, 64));
    require(used_ <= kBytes, "the image is full");
    if (data != nullptr) std::memcpy(place, data, bytes);
    return place;
  }
  llvm::StringRef contents() const { return {start_, static_cast<size_t>(used_)}; }

 private:
  char* start_;
  int64_t used_ = 0;
};

struct KernelCall {
  std::string function;
  const char* frame;
};

// A kernel's code takes no context, so each stage of a kernel has a stand-in of its own.
std::function<void(size_t stage, const int64_t* frame)> on_call;
template <size_t... kStages>
constexpr auto stand_ins(std::index_sequence<kStages...>) {
  return std::array{cpu::MachineCode{[](const int64_t* frame) { on_call(kStages, frame); }}...};
}

void emit_main(llvm::Function& main, const Image& image, const std::vector<KernelCall>& calls,
               const char* result, int64_t bytes) {
  llvm::Module& module = *main.getParent();
  llvm::IRBuilder<> builder(llvm::BasicBlock::Create(main.getContext(), "", &main));
  llvm::Constant* data =
      llvm::ConstantDataArray::getString(main.getContext(), image.contents(), false);
  auto* memory =
      llvm::cast<llvm::GlobalVariable>(module.getOrInsertGlobal("image", data->getType()));
  memory->setInitializer(data);
  memory->setSection(".image");
  const auto address = [&](const char* pointer) {
    return builder.getInt64(reinterpret_cast<intptr_t>(pointer));
  };
  for (const auto& [function, frame] : calls) {
    builder.CreateCall(
        module.getOrInsertFunction(function, builder.getVoidTy(), builder.getInt64Ty()),
        address(frame));
  }
  const auto system_call = [&](int number, int first, llvm::Value* second, int64_t third) {
    llvm::Type* word = builder.getInt64Ty();
    auto* type = llvm::FunctionType::get(builder.getVoidTy(), {word, word, word, word}, false);
    builder.CreateCall(
        llvm::InlineAsm::get(type, "svc #0", "{x8},{x0},{x1},{x2},~{x0},~{memory}", true),
        {builder.getInt64(number), builder.getInt64(first), second, builder.getInt64(third)});
  };
  constexpr int kWrite = 64;
  constexpr int kExit = 93;
  system_call(kWrite, 1, address(result), bytes);
  system_call(kExit, 0, builder.getInt64(0), 0);
  builder.CreateUnreachable();
}

Array run_on_arm(const RandomCase& narrow, const cpu::Target& target) {
  const cpu::Program program =
      cpu::plan(narrow.graph, {target, 1, int64_t{1} << 30}, bounds_of(narrow));
  Image image;
  const cpu::ThreadPool pool;
  cpu::RunState run{.pool = pool, .workspace = image.add(1 << 20)};
  char* const arena = image.add(program.arena_bytes);
  for (const cpu::Array& array : program.arrays) {
    const bool is_argument = array.kind == cpu::Array::Kind::Argument;
    run.addresses.push_back(
        array.kind == cpu::Array::Kind::Temporary
            ? arena + array.offset
            : image.add(array.bytes, is_argument
                                         ? narrow.inputs.arguments[array.index].bytes().data()
                                         : nullptr));
  }

  llvm::SmallString<64> unique;
  require(!llvm::sys::fs::createUniqueDirectory("quickmatch-arm", unique),
          "cannot make a directory");
  const std::filesystem::path folder = unique.str().str();
  LLVMInitializeAArch64AsmParser();
  cpu::CodeGenerator generator(target, cpu::CodeGenerator::Output::Object);
  const auto compile = [&](const std::string& name,
                           const std::function<void(llvm::Function&)>& emit) {
    std::ofstream(folder / (name + ".o")) << generator.compile(name, emit);
  };
  std::vector<KernelCall> calls;
  bool uses_dot = false;
  for (size_t position = 0; position < program.steps.size(); ++position) {
    const auto& kernel = std::get<cpu::Kernel>(program.steps[position]);
    require(kernel.zeroed.empty(), "only calls are replayed, and not the zeroing of scratch");
    const auto name = [&](size_t stage) { return join_text("kernel_", position, "_", stage); };
    std::vector<cpu::MachineCodeRef> code;
    for (const cpu::Nest& nest : kernel.stages) {
      uses_dot |= nest.schedule.dot && !nest.schedule.dot.is_emulated;
      compile(name(code.size()),
              [&](llvm::Function& function) { cpu::emit_nest(nest, target, function); });
      code.push_back(std::make_shared<cpu::MachineCode>(
          stand_ins(std::make_index_sequence<24>()).at(code.size())));
    }
    on_call = [&](size_t stage, const int64_t* frame) {
      std::vector<int64_t> words;
      cpu::append_frame(kernel.stages[stage], words);
      calls.push_back({name(stage), image.add(std::ssize(words) * 8, frame)});
    };
    cpu::run_whole(cpu::Launch(kernel, program, code, target.tuning), run);
  }
  EXPECT_TRUE(uses_dot) << program;
  const Type& type = narrow.graph[narrow.graph.outputs[0]].type;
  compile("_start", [&](llvm::Function& main) {
    emit_main(main, image, calls, run.addresses[program.outputs[0]], type.bytes());
  });

  const std::string command = join_text(
      "cd '", folder.string(), "' && ld.lld *.o -o program --section-start=.image=", std::hex,
      Image::kAddress, " && qemu-aarch64 -cpu max program > result");
  // NOLINTNEXTLINE(bugprone-command-processor): the shell expands the list of objects
  EXPECT_EQ(std::system(command.c_str()), 0) << command;
  std::string bytes(type.bytes(), 0);
  std::ifstream(folder / "result").read(bytes.data(), type.bytes());
  std::filesystem::remove_all(folder);
  return Array::from_bytes(type, bytes.data());
}

TEST(Arm, EachDotInstructionGivesTheExactResult) {
  for (const cpu::Dot& dot : cpu::Target::named("neoverse-v2").dots) {
    cpu::Target target = cpu::Target::named("neoverse-v2");
    target.dots = {dot};
    const auto schemes = is_half(dot->a)
                             ? std::array{Scheme::Half, Scheme::HalfGradient}
                             : std::array{Scheme::IntegerMatmul, Scheme::DynamicByGroup};
    for (const Scheme scheme : schemes) {
      const NarrowShape shape{19, 38, 96, 32, DType::BF16, scheme == Scheme::DynamicByGroup};
      const RandomCase wide = narrow_case(scheme, shape, DType::F32);
      const Array actual = run_on_arm(narrow_case(scheme, shape, DType::BF16), target);
      EXPECT_LT(relative_error(actual, interpret(wide.graph, wide.inputs)[0]), 1e-6) << dot->name;
    }
  }
}

}  // namespace
}  // namespace quickmatch::testing
