// Our declaration of the PJRT interface, against the real header from xla-cpu-pjrt.
#include <gtest/gtest.h>

#include "pjrt/runtime/abi.h"

#if __has_include(<pjrt_c_api.h>)
#include <pjrt_c_api.h>

namespace quickmatch::pjrt::abi {
namespace {

template <typename Call>
constexpr size_t kHeader = offsetof(Sized<Call>, fields);

// A function has the same place in the table, and we pass at least its whole structure.
#define EXPECT_CALL_IS(Call, Function)                               \
  EXPECT_EQ(offsetof(Api, functions) + Call::kIndex * sizeof(void*), \
            offsetof(PJRT_Api, Function));                           \
  EXPECT_GE(sizeof(Sized<Call>), sizeof(Function##_Args))

#define EXPECT_SAME_FIELD(header, Ours, ours, Theirs, theirs)           \
  EXPECT_EQ((header) + offsetof(Ours, ours), offsetof(Theirs, theirs)); \
  EXPECT_EQ(sizeof(decltype(std::declval<Ours>().ours)),                \
            sizeof(decltype(std::declval<Theirs>().theirs)))
#define EXPECT_FIELD(Ours, ours, Theirs, theirs) \
  EXPECT_SAME_FIELD(kHeader<Ours>, Ours, ours, Theirs, theirs)

#define EXPECT_ON(Call, Function, first) \
  EXPECT_CALL_IS(Call, Function);        \
  EXPECT_FIELD(Call, object, Function##_Args, first)

// NOLINTBEGIN(bugprone-sizeof-expression): fields that are pointers are measured on purpose
TEST(PjrtAbi, TheTableIsThatOfTheHeader) {
  EXPECT_EQ(kMajorVersion, PJRT_API_MAJOR);
  EXPECT_LE(kOldestMinorVersion, PJRT_API_MINOR);
  EXPECT_SAME_FIELD(0, Api, size, PJRT_Api, struct_size);
  EXPECT_SAME_FIELD(0, Api, major_version, PJRT_Api, pjrt_api_version.major_version);
  EXPECT_SAME_FIELD(0, Api, minor_version, PJRT_Api, pjrt_api_version.minor_version);
  EXPECT_EQ(kResourceExhausted, PJRT_Error_Code_RESOURCE_EXHAUSTED);
}

TEST(PjrtAbi, CallsOnOneObjectAreThoseOfTheHeader) {
  EXPECT_CALL_IS(Initialize, PJRT_Plugin_Initialize);
  EXPECT_ON(DestroyError, PJRT_Error_Destroy, error);
  EXPECT_ON(DestroyEvent, PJRT_Event_Destroy, event);
  EXPECT_ON(AwaitEvent, PJRT_Event_Await, event);
  EXPECT_ON(DestroyClient, PJRT_Client_Destroy, client);
  EXPECT_ON(DestroyCompiled, PJRT_Executable_Destroy, executable);
  EXPECT_ON(DestroyExecutable, PJRT_LoadedExecutable_Destroy, executable);
  EXPECT_ON(DestroyBuffer, PJRT_Buffer_Destroy, buffer);
  EXPECT_ON(ErrorMessage, PJRT_Error_Message, error);
  EXPECT_FIELD(ErrorMessage, answer.data, PJRT_Error_Message_Args, message);
  EXPECT_FIELD(ErrorMessage, answer.size, PJRT_Error_Message_Args, message_size);
  EXPECT_ON(ErrorCode, PJRT_Error_GetCode, error);
  EXPECT_FIELD(ErrorCode, answer, PJRT_Error_GetCode_Args, code);
  EXPECT_ON(PlatformName, PJRT_Client_PlatformName, client);
  EXPECT_FIELD(PlatformName, answer.data, PJRT_Client_PlatformName_Args, platform_name);
  EXPECT_FIELD(PlatformName, answer.size, PJRT_Client_PlatformName_Args, platform_name_size);
  EXPECT_ON(PlatformVersion, PJRT_Client_PlatformVersion, client);
  EXPECT_FIELD(PlatformVersion, answer.data, PJRT_Client_PlatformVersion_Args, platform_version);
  EXPECT_FIELD(PlatformVersion, answer.size, PJRT_Client_PlatformVersion_Args,
               platform_version_size);
  EXPECT_ON(AddressableDevices, PJRT_Client_AddressableDevices, client);
  EXPECT_FIELD(AddressableDevices, answer.data, PJRT_Client_AddressableDevices_Args,
               addressable_devices);
  EXPECT_FIELD(AddressableDevices, answer.size, PJRT_Client_AddressableDevices_Args,
               num_addressable_devices);
  EXPECT_ON(DeviceId, PJRT_DeviceDescription_Id, device_description);
  EXPECT_FIELD(DeviceId, answer, PJRT_DeviceDescription_Id_Args, id);
  EXPECT_ON(DeviceKind, PJRT_DeviceDescription_Kind, device_description);
  EXPECT_FIELD(DeviceKind, answer.data, PJRT_DeviceDescription_Kind_Args, device_kind);
  EXPECT_FIELD(DeviceKind, answer.size, PJRT_DeviceDescription_Kind_Args, device_kind_size);
  EXPECT_ON(DeviceDescription, PJRT_Device_GetDescription, device);
  EXPECT_FIELD(DeviceDescription, answer, PJRT_Device_GetDescription_Args, device_description);
  EXPECT_ON(GetCompiled, PJRT_LoadedExecutable_GetExecutable, loaded_executable);
  EXPECT_FIELD(GetCompiled, answer, PJRT_LoadedExecutable_GetExecutable_Args, executable);
}

TEST(PjrtAbi, TheOtherCallsAreThoseOfTheHeader) {
  EXPECT_CALL_IS(CreateClient, PJRT_Client_Create);
  EXPECT_FIELD(CreateClient, options, PJRT_Client_Create_Args, create_options);
  EXPECT_FIELD(CreateClient, option_count, PJRT_Client_Create_Args, num_options);
  EXPECT_FIELD(CreateClient, client, PJRT_Client_Create_Args, client);

  EXPECT_CALL_IS(Compile, PJRT_Client_Compile);
  EXPECT_FIELD(Compile, client, PJRT_Client_Compile_Args, client);
  EXPECT_FIELD(Compile, source, PJRT_Client_Compile_Args, program);
  EXPECT_FIELD(Compile, options.data, PJRT_Client_Compile_Args, compile_options);
  EXPECT_FIELD(Compile, options.size, PJRT_Client_Compile_Args, compile_options_size);
  EXPECT_FIELD(Compile, executable, PJRT_Client_Compile_Args, executable);

  EXPECT_CALL_IS(BufferFromHost, PJRT_Client_BufferFromHostBuffer);
  EXPECT_FIELD(BufferFromHost, client, PJRT_Client_BufferFromHostBuffer_Args, client);
  EXPECT_FIELD(BufferFromHost, data, PJRT_Client_BufferFromHostBuffer_Args, data);
  EXPECT_FIELD(BufferFromHost, element_type, PJRT_Client_BufferFromHostBuffer_Args, type);
  EXPECT_FIELD(BufferFromHost, dims, PJRT_Client_BufferFromHostBuffer_Args, dims);
  EXPECT_FIELD(BufferFromHost, rank, PJRT_Client_BufferFromHostBuffer_Args, num_dims);
  EXPECT_FIELD(BufferFromHost, semantics, PJRT_Client_BufferFromHostBuffer_Args,
               host_buffer_semantics);
  EXPECT_FIELD(BufferFromHost, device, PJRT_Client_BufferFromHostBuffer_Args, device);
  EXPECT_FIELD(BufferFromHost, done, PJRT_Client_BufferFromHostBuffer_Args, done_with_host_buffer);
  EXPECT_FIELD(BufferFromHost, buffer, PJRT_Client_BufferFromHostBuffer_Args, buffer);

  EXPECT_CALL_IS(MemoryStats, PJRT_Device_MemoryStats);
  EXPECT_FIELD(MemoryStats, device, PJRT_Device_MemoryStats_Args, device);
  EXPECT_FIELD(MemoryStats, in_use, PJRT_Device_MemoryStats_Args, bytes_in_use);
  EXPECT_FIELD(MemoryStats, peak.value, PJRT_Device_MemoryStats_Args, peak_bytes_in_use);
  EXPECT_FIELD(MemoryStats, peak.is_set, PJRT_Device_MemoryStats_Args, peak_bytes_in_use_is_set);
  EXPECT_FIELD(MemoryStats, limit.value, PJRT_Device_MemoryStats_Args, bytes_limit);
  EXPECT_FIELD(MemoryStats, limit.is_set, PJRT_Device_MemoryStats_Args, bytes_limit_is_set);

  EXPECT_CALL_IS(OptimizedProgram, PJRT_Executable_OptimizedProgram);
  EXPECT_FIELD(OptimizedProgram, compiled, PJRT_Executable_OptimizedProgram_Args, executable);
  EXPECT_FIELD(OptimizedProgram, program, PJRT_Executable_OptimizedProgram_Args, program);
  EXPECT_ON(BufferBytes, PJRT_Buffer_OnDeviceSizeInBytes, buffer);
  EXPECT_FIELD(BufferBytes, answer, PJRT_Buffer_OnDeviceSizeInBytes_Args, on_device_size_in_bytes);

  EXPECT_CALL_IS(Serialize, PJRT_Executable_Serialize);
  EXPECT_FIELD(Serialize, compiled, PJRT_Executable_Serialize_Args, executable);
  EXPECT_FIELD(Serialize, bytes.data, PJRT_Executable_Serialize_Args, serialized_bytes);
  EXPECT_FIELD(Serialize, bytes.size, PJRT_Executable_Serialize_Args, serialized_bytes_size);
  EXPECT_FIELD(Serialize, owner, PJRT_Executable_Serialize_Args, serialized_executable);
  EXPECT_FIELD(Serialize, destroy, PJRT_Executable_Serialize_Args, serialized_executable_deleter);

  EXPECT_CALL_IS(Deserialize, PJRT_Executable_DeserializeAndLoad);
  EXPECT_FIELD(Deserialize, client, PJRT_Executable_DeserializeAndLoad_Args, client);
  EXPECT_FIELD(Deserialize, bytes.data, PJRT_Executable_DeserializeAndLoad_Args,
               serialized_executable);
  EXPECT_FIELD(Deserialize, bytes.size, PJRT_Executable_DeserializeAndLoad_Args,
               serialized_executable_size);
  EXPECT_FIELD(Deserialize, executable, PJRT_Executable_DeserializeAndLoad_Args, loaded_executable);

  EXPECT_CALL_IS(Execute, PJRT_LoadedExecutable_Execute);
  EXPECT_FIELD(Execute, executable, PJRT_LoadedExecutable_Execute_Args, executable);
  EXPECT_FIELD(Execute, options, PJRT_LoadedExecutable_Execute_Args, options);
  EXPECT_FIELD(Execute, arguments, PJRT_LoadedExecutable_Execute_Args, argument_lists);
  EXPECT_FIELD(Execute, device_count, PJRT_LoadedExecutable_Execute_Args, num_devices);
  EXPECT_FIELD(Execute, argument_count, PJRT_LoadedExecutable_Execute_Args, num_args);
  EXPECT_FIELD(Execute, results, PJRT_LoadedExecutable_Execute_Args, output_lists);
  EXPECT_FIELD(Execute, done, PJRT_LoadedExecutable_Execute_Args, device_complete_events);

  EXPECT_CALL_IS(BufferToHost, PJRT_Buffer_ToHostBuffer);
  EXPECT_FIELD(BufferToHost, buffer, PJRT_Buffer_ToHostBuffer_Args, src);
  EXPECT_FIELD(BufferToHost, layout, PJRT_Buffer_ToHostBuffer_Args, host_layout);
  EXPECT_FIELD(BufferToHost, destination, PJRT_Buffer_ToHostBuffer_Args, dst);
  EXPECT_FIELD(BufferToHost, bytes, PJRT_Buffer_ToHostBuffer_Args, dst_size);
  EXPECT_FIELD(BufferToHost, done, PJRT_Buffer_ToHostBuffer_Args, event);
}

TEST(PjrtAbi, TheStructuresInsideCallsAreThoseOfTheHeader) {
  EXPECT_EQ(sizeof(Option), PJRT_NamedValue_STRUCT_SIZE);
  EXPECT_SAME_FIELD(0, Option, name.data, PJRT_NamedValue, name);
  EXPECT_SAME_FIELD(0, Option, name.size, PJRT_NamedValue, name_size);
  EXPECT_SAME_FIELD(0, Option, kind, PJRT_NamedValue, type);
  EXPECT_SAME_FIELD(0, Option, value, PJRT_NamedValue, int64_array_value);
  EXPECT_SAME_FIELD(0, Option, count, PJRT_NamedValue, value_size);
  EXPECT_EQ(+Option::String, +PJRT_NamedValue_kString);
  EXPECT_EQ(+Option::Integers, +PJRT_NamedValue_kInt64List);
  EXPECT_EQ(+Option::Float, +PJRT_NamedValue_kFloat);
  EXPECT_EQ(+Option::Bool, +PJRT_NamedValue_kBool);

  EXPECT_FIELD(Source, code.data, PJRT_Program, code);
  EXPECT_FIELD(Source, code.size, PJRT_Program, code_size);
  EXPECT_FIELD(Source, format.data, PJRT_Program, format);
  EXPECT_FIELD(Source, format.size, PJRT_Program, format_size);
  EXPECT_EQ(Layout{}.tiled_size, PJRT_Buffer_MemoryLayout_Tiled_STRUCT_SIZE);
  EXPECT_FIELD(Layout, minor_to_major, PJRT_Buffer_MemoryLayout, tiled.minor_to_major);
  EXPECT_FIELD(Layout, rank, PJRT_Buffer_MemoryLayout, tiled.minor_to_major_size);
  EXPECT_FIELD(Layout, kind, PJRT_Buffer_MemoryLayout, type);
  EXPECT_EQ(Layout{}.kind, PJRT_Buffer_MemoryLayout_Type_Tiled);
  EXPECT_FIELD(ExecuteOptions, kept_arguments, PJRT_ExecuteOptions, non_donatable_input_indices);
  EXPECT_FIELD(ExecuteOptions, kept_argument_count, PJRT_ExecuteOptions,
               num_non_donatable_input_indices);
  EXPECT_GE(sizeof(Sized<ExecuteOptions>), sizeof(PJRT_ExecuteOptions));
  EXPECT_EQ(BufferFromHost{}.semantics, PJRT_HostBufferSemantics_kImmutableOnlyDuringCall);
}
// NOLINTEND(bugprone-sizeof-expression)

TEST(PjrtAbi, ElementTypesAreThoseOfTheHeader) {
  const std::pair<DType, int> codes[kDTypeCount] = {
      {DType::Bool, PJRT_Buffer_Type_PRED}, {DType::U8, PJRT_Buffer_Type_U8},
      {DType::U16, PJRT_Buffer_Type_U16},   {DType::U32, PJRT_Buffer_Type_U32},
      {DType::U64, PJRT_Buffer_Type_U64},   {DType::I8, PJRT_Buffer_Type_S8},
      {DType::I16, PJRT_Buffer_Type_S16},   {DType::I32, PJRT_Buffer_Type_S32},
      {DType::I64, PJRT_Buffer_Type_S64},   {DType::F16, PJRT_Buffer_Type_F16},
      {DType::BF16, PJRT_Buffer_Type_BF16}, {DType::F32, PJRT_Buffer_Type_F32},
      {DType::F64, PJRT_Buffer_Type_F64}};
  for (const auto& [dtype, code] : codes) EXPECT_EQ(element_type(dtype), code) << dtype;
}

}  // namespace
}  // namespace quickmatch::pjrt::abi
#else
TEST(PjrtAbi, IsThatOfTheHeader) { GTEST_SKIP() << "this needs xla-cpu-pjrt"; }
#endif
