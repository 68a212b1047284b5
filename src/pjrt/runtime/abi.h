// The parts of the PJRT C API that we call, as of version 0.81. A plugin exports one table of
// functions. Each takes a pointer to its own structure of arguments, and returns an error or null.
// Within a major version, the table and the structures only ever grow at their ends.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ir/type.h"

namespace quickmatch::pjrt::abi {

inline constexpr int kMajorVersion = 0;
// The table was last rearranged in this version.
inline constexpr int kOldestMinorVersion = 57;

struct Error;
struct Event;
struct Client;
struct Device;
struct Description;
struct Executable;  // one that is loaded on a device
struct Compiled;    // its code, apart from any device
struct Serialized;
struct Buffer;

struct Api {
  size_t size;
  void* extensions;
  size_t version_size;
  void* version_extensions;
  int major_version;
  int minor_version;
  Error* (*functions[71])(void* arguments);  // as far as we need them
};

// The header and the padding around each structure's own fields. A newer plugin rejects a structure
// that is shorter than its own version of it, and takes zero to mean that a new field is unused.
template <typename Fields>
struct Sized {
  size_t size = sizeof(Sized);
  void* extensions = nullptr;
  Fields fields;
  std::byte newer_fields[128] = {};
};

struct Text {
  const char* data;
  size_t size;
};

// Options are passed as an array, so they have their exact size.
struct Option {
  enum Kind : int { String, Integer, Integers, Float, Bool };
  size_t size = sizeof(Option);
  void* extensions = nullptr;
  Text name;
  Kind kind;
  uint64_t value;  // the elements' address, or a scalar's own bits
  size_t count;
};

struct Source {  // PJRT_Program
  Text code;
  Text format;
};

struct Layout {
  size_t tiled_size = 7 * sizeof(size_t);
  void* tiled_extensions = nullptr;
  const int64_t* minor_to_major;
  size_t rank;
  const void* tiles[3];
  int kind;  // zero for tiled
};

struct ExecuteOptions {
  void* callbacks[4];
  int launch_id;
  const int64_t* kept_arguments;  // not donated, though the module marks them so
  size_t kept_argument_count;
};

inline constexpr int kResourceExhausted = 8;

constexpr int element_type(DType dtype) {
  constexpr int kCodes[kDTypeCount] = {1, 6, 7, 8, 9, 2, 3, 4, 5, 10, 13, 11, 12};
  return kCodes[static_cast<int>(dtype)];
}

// The calls. `kIndex` is the function's index in the table.

template <int kIndexInTable, typename Object>
struct On {
  static constexpr int kIndex = kIndexInTable;
  Object* object;
};
using DestroyError = On<0, Error>;
using Initialize = On<3, void>;
using DestroyEvent = On<5, Event>;
using AwaitEvent = On<8, Event>;
using DestroyClient = On<11, Client>;
using DestroyCompiled = On<40, Compiled>;
using DestroyExecutable = On<50, Executable>;
using DestroyBuffer = On<58, Buffer>;

template <int kIndexInTable, typename Object, typename Answer>
struct Ask {
  static constexpr int kIndex = kIndexInTable;
  Object* object;
  Answer answer;
};
struct Devices {
  Device* const* data;
  size_t size;
};
using ErrorMessage = Ask<1, Error, Text>;
using ErrorCode = Ask<2, Error, int>;
using PlatformName = Ask<12, Client, Text>;
using PlatformVersion = Ask<14, Client, Text>;
using AddressableDevices = Ask<16, Client, Devices>;
using DeviceId = Ask<23, Description, int>;
using DeviceKind = Ask<26, Description, Text>;
using DeviceDescription = Ask<29, Device, Description*>;
using BufferBytes = Ask<64, Buffer, size_t>;
using GetCompiled = Ask<51, Executable, Compiled*>;

struct CreateClient {
  static constexpr int kIndex = 10;
  const Option* options;
  size_t option_count;
  void* key_value_store[4];
  Client* client;  // out
};

struct Compile {
  static constexpr int kIndex = 20;
  Client* client;
  const Sized<Source>* source;
  Text options;            // a CompileOptionsProto
  Executable* executable;  // out
};

struct BufferFromHost {
  static constexpr int kIndex = 22;
  Client* client;
  const void* data;
  int element_type;
  const int64_t* dims;
  size_t rank;
  const int64_t* strides;
  size_t stride_count;
  int semantics;  // zero: `data` is read only during the call
  Device* device;
  void* memory;
  void* layout;
  Event* done;     // out
  Buffer* buffer;  // out
};

struct MemoryStats {
  static constexpr int kIndex = 34;
  struct Figure {
    int64_t value;
    bool is_set;
  };
  Device* device;
  int64_t in_use;  // out, like the rest
  Figure peak, allocations, largest, limit;
  Figure others[6];
};

struct OptimizedProgram {
  static constexpr int kIndex = 48;
  Compiled* compiled;
  Sized<Source>* program;  // its code is filled in, or only the code's size if that is null
};

struct Serialize {
  static constexpr int kIndex = 49;
  Compiled* compiled;
  Text bytes;                    // out
  Serialized* owner;             // out
  void (*destroy)(Serialized*);  // out
};

struct Deserialize {
  static constexpr int kIndex = 56;
  Client* client;
  Text bytes;
  Executable* executable;  // out
};

struct Execute {
  static constexpr int kIndex = 55;
  Executable* executable;
  const Sized<ExecuteOptions>* options;
  Buffer* const* const* arguments;  // by device
  size_t device_count;
  size_t argument_count;
  Buffer** const* results;  // out, by device
  Event** done;             // out, by device
};

struct BufferToHost {
  static constexpr int kIndex = 70;
  Buffer* buffer;
  const Sized<Layout>* layout;
  void* destination;
  size_t bytes;
  Event* done;  // out
};

}  // namespace quickmatch::pjrt::abi
