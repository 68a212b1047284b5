#include "pjrt/selection.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "pjrt/hardware.h"

namespace quickmatch::pjrt {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kNames[] = {"CPU", "CUDA", "TPU", "LIBRARY"};
constexpr const char* kVariables[] = {"PJRT_DEVICE",
                                      "PJRT_LIBRARY_PATH",
                                      "LOCAL_RANK",
                                      "CPU_NUM_DEVICES",
                                      "GPU_NUM_DEVICES",
                                      "TPU_LIBRARY_PATH",
                                      "CUDA_VISIBLE_DEVICES",
                                      "PJRT_ALLOCATOR_FRACTION",
                                      "PJRT_ALLOCATOR_PREALLOCATE",
                                      "PJRT_ALLOCATOR_CUDA_ASYNC",
                                      "XLA_USE_SPMD"};

// The plugin never gives memory back, so the rest is kept for PyTorch's own CUDA tensors.
constexpr float kDefaultMemoryFraction = 0.75;

// The newest first, each with the oldest driver that runs it.
struct CudaPackage {
  int cuda;
  int driver;

  std::string file() const {
    return join_text("jax_plugins/xla_cuda", cuda, "/xla_cuda_plugin.so");
  }
  std::string command() const {
    return join_text("pip install jax-cuda", cuda, "-pjrt 'jax-cuda", cuda, "-plugin[with-cuda]'");
  }
};
constexpr CudaPackage kCudaPackages[] = {{13, 580}, {12, 525}};

class Finder {
 public:
  explicit Finder(const Selection& selection) : selection_(selection) {}

  std::string variable(const std::string& name) const {
    const auto found = selection_.variables.find(name);
    return found == selection_.variables.end() ? "" : found->second;
  }

  std::optional<int> number(const std::string& name, int least) const {
    const std::string text = variable(name);
    if (text.empty()) return std::nullopt;
    int value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error == std::errc() && end == text.data() + text.size() && value >= least) return value;
    throw BadSetting(
        join_text(name, " is '", text, "', but must be a whole number, ", least, " or more"));
  }

  bool flag(const std::string& name) const {
    const std::string text = variable(name);
    if (text == "1" || text == "true") return true;
    if (text.empty() || text == "0" || text == "false") return false;
    throw BadSetting(join_text(name, " is '", text, "', but must be true, false, 1 or 0"));
  }

  std::optional<float> fraction(const std::string& name) const {
    const std::string text = variable(name);
    if (text.empty()) return std::nullopt;
    float value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error == std::errc() && end == text.data() + text.size() && value > 0 && value <= 1)
      return value;
    throw BadSetting(join_text(name, " is '", text, "', but must be above 0 and at most 1"));
  }

  // By default the plugin would open every GPU, and take most of the memory of each at once.
  std::map<std::string, ClientOption> cuda_options() const {
    return {
        {"visible_devices", std::vector<int64_t>{local_rank()}},
        {"memory_fraction", fraction("PJRT_ALLOCATOR_FRACTION").value_or(kDefaultMemoryFraction)},
        {"preallocate", flag("PJRT_ALLOCATOR_PREALLOCATE")},
        {"allocator", std::string(flag("PJRT_ALLOCATOR_CUDA_ASYNC") ? "cuda_async" : "default")}};
  }

  // Launchers set it to -1 for a process that is on its own.
  int local_rank() const { return std::max(number("LOCAL_RANK", -1).value_or(0), 0); }

  // Empty unless the variable is set.
  fs::path named_library(const std::string& name) const {
    fs::path path = variable(name);
    require(path.empty() || is_file(path), name, " is ", path, ", which is not a file");
    return path;
  }

  int gpu_count(const Hardware& hardware) const {
    const int present =
        hardware.is_wsl ? number("GPU_NUM_DEVICES", 1).value_or(1) : hardware.nvidia_devices;
    // We never set this variable, but the driver obeys it. An empty value hides all GPUs.
    if (!selection_.variables.contains("CUDA_VISIBLE_DEVICES")) return present;
    const std::string visible = variable("CUDA_VISIBLE_DEVICES");
    if (visible.empty() || visible.starts_with('-')) return 0;
    return std::min<int>(present, std::ranges::count(visible, ',') + 1);
  }

  Target cuda(const Hardware& hardware) const {
    std::vector<std::string> problems;
    if (hardware.nvidia_devices == 0 && !hardware.is_wsl) {
      problems.push_back(
          hardware.nvidia_cards > 0
              ? "No driver offers this machine's NVIDIA GPU: install NVIDIA's driver, or give this "
                "container the GPU."
              : "This machine has no NVIDIA GPU." + alternative(hardware));
    } else if (gpu_count(hardware) == 0) {
      problems.emplace_back("CUDA_VISIBLE_DEVICES hides every GPU.");
    } else if (!hardware.is_wsl) {
      add_if_too_few(problems, gpu_count(hardware), "GPU");
    }

    const auto suits = [&](const CudaPackage& package) {
      return hardware.nvidia_driver == 0 || hardware.nvidia_driver >= package.driver;
    };
    fs::path library = named_library("PJRT_LIBRARY_PATH");
    for (const CudaPackage& package : kCudaPackages) {
      if (library.empty() && suits(package)) library = installed(package.file());
    }
    const auto* const best = std::ranges::find_if(kCudaPackages, suits);
    if (library.empty() && best == std::end(kCudaPackages)) {
      problems.push_back(join_text("NVIDIA's driver is version ", hardware.nvidia_driver,
                                   ": install version ", kCudaPackages[0].driver, " or later."));
    } else if (library.empty()) {
      const std::string driver =
          join_text(" for version ", hardware.nvidia_driver, " of the driver");
      problems.push_back(join_text("XLA's CUDA plugin", best == kCudaPackages ? "" : driver,
                                   " is not installed: ", best->command()));
    }
    refuse_if_any(problems, DeviceType::Cuda);
    return {library, local_rank(), cuda_options()};
  }

  Target tpu(const Hardware& hardware) const {
    std::vector<std::string> problems;
    if (hardware.tpu_chips == 0) {
      problems.push_back("This machine has no TPU." + alternative(hardware));
    } else {
      add_if_too_few(problems, hardware.tpu_chips, "TPU chip");
    }
    fs::path library = named_library("PJRT_LIBRARY_PATH");
    if (library.empty()) library = named_library("TPU_LIBRARY_PATH");
    if (library.empty()) library = installed("libtpu/libtpu.so");
    if (library.empty())
      problems.emplace_back("The TPU plugin is not installed: pip install libtpu");
    refuse_if_any(problems, DeviceType::Tpu);
    return {library};  // its environment shows it one chip
  }

 private:
  static bool is_file(const fs::path& path) {
    std::error_code unreadable;
    return fs::is_regular_file(path, unreadable);
  }

  fs::path installed(const fs::path& file) const {
    for (const fs::path& directory : selection_.packages) {
      if (is_file(directory / file)) return directory / file;
    }
    return {};
  }

  static std::string alternative(const Hardware& hardware) {
    if (hardware.tpu_chips > 0) return " It has a TPU: set PJRT_DEVICE=TPU.";
    if (hardware.nvidia_cards > 0 || hardware.nvidia_devices > 0) {
      return " It has an NVIDIA GPU: set PJRT_DEVICE=CUDA.";
    }
    if (hardware.amd_cards > 0) return " It has an AMD GPU: name its plugin in PJRT_LIBRARY_PATH.";
    return " PJRT_DEVICE=CPU needs none.";
  }

  void add_if_too_few(std::vector<std::string>& problems, int count, std::string_view unit) const {
    if (local_rank() < count) return;
    problems.push_back(join_text("LOCAL_RANK is ", local_rank(), ", but this process can see only ",
                                 count, ' ', unit, count == 1 ? "." : "s."));
  }

  static void refuse_if_any(const std::vector<std::string>& problems, DeviceType type) {
    std::string message = join_text("the xla device cannot run on ", name_of(type), ':');
    for (const std::string& problem : problems) message += "\n- " + problem;
    require(problems.empty(), message);
  }

  const Selection& selection_;
};

}  // namespace

std::string_view name_of(DeviceType type) { return kNames[static_cast<int>(type)]; }

DeviceType parse_device_type(std::string_view name) {
  const auto* const found = std::ranges::find(kNames, name);
  if (found != std::end(kNames)) return static_cast<DeviceType>(found - kNames);
  throw BadSetting(join_text("PJRT_DEVICE is '", name,
                             "', but must be CPU, CUDA, TPU, or LIBRARY for the plugin that "
                             "PJRT_LIBRARY_PATH names"));
}

Selection Selection::from_environment(std::vector<fs::path> packages) {
  Selection selection{.packages = std::move(packages)};
  for (const char* name : kVariables) {
    if (const char* value = std::getenv(name)) selection.variables[name] = value;
  }
  return selection;
}

DeviceType Selection::device_type() const {
  const Finder finder(*this);
  const std::string name = finder.variable("PJRT_DEVICE");
  const DeviceType type = name.empty() ? DeviceType::Cpu : parse_device_type(name);
  if (type == DeviceType::Cuda || type == DeviceType::Tpu) return type;
  const fs::path library = finder.variable("PJRT_LIBRARY_PATH");
  if (library.empty() && type == DeviceType::Library) {
    throw BadSetting("PJRT_DEVICE is LIBRARY, so PJRT_LIBRARY_PATH must name a PJRT plugin");
  }
  // The CUDA and TPU plugins get their hardware checks even when they are given by path.
  if (library.filename() == "libtpu.so") return DeviceType::Tpu;
  if (library.filename() == "xla_cuda_plugin.so") return DeviceType::Cuda;
  return library.empty() ? DeviceType::Cpu : DeviceType::Library;
}

int Selection::local_device_count() const {
  const Finder finder(*this);
  const DeviceType type = device_type();
  if (type == DeviceType::Tpu) return std::max(1, Hardware::find(root).tpu_chips);
  const std::optional<int> gpus =
      type == DeviceType::Cpu ? std::nullopt : finder.number("GPU_NUM_DEVICES", 1);
  if (gpus) return *gpus;
  if (type == DeviceType::Cuda) return std::max(1, finder.gpu_count(Hardware::find(root)));
  return finder.number("CPU_NUM_DEVICES", 1).value_or(1);
}

bool Selection::uses_spmd() const { return Finder(*this).flag("XLA_USE_SPMD"); }

std::optional<Target> Selection::find_plugin() const {
  const Finder finder(*this);
  const DeviceType type = device_type();
  if (type == DeviceType::Cpu) return std::nullopt;
  Target target = type == DeviceType::Cuda ? finder.cuda(Hardware::find(root))
                  : type == DeviceType::Tpu
                      ? finder.tpu(Hardware::find(root))
                      : Target{finder.named_library("PJRT_LIBRARY_PATH"), finder.local_rank()};
  target.uses_all_devices = uses_spmd();
  if (!target.uses_all_devices) return target;
  target.options.erase("visible_devices");
  if (const auto count = finder.number("CPU_NUM_DEVICES", 1); count && type == DeviceType::Library)
    target.options["cpu_device_count"] = int64_t{*count};
  return target;
}

std::map<std::string, std::string> Selection::plugin_variables() const {
  std::map<std::string, std::string> wanted{{"TF_CPP_MIN_LOG_LEVEL", "1"}};  // warnings and errors
  if (device_type() == DeviceType::Tpu && !uses_spmd()) {
    // Each process is a whole system of one chip, since collectives go through the host.
    wanted.insert({{"TPU_VISIBLE_CHIPS", std::to_string(Finder(*this).local_rank())},
                   {"TPU_CHIPS_PER_PROCESS_BOUNDS", "1,1,1"},
                   {"TPU_PROCESS_BOUNDS", "1,1,1"}});
  }
  return wanted;
}

}  // namespace quickmatch::pjrt
