#import <Foundation/Foundation.h>
#import <Metal/Metal.h>
#include <sys/sysctl.h>

#include "mps/gpu.h"

namespace torch_tiled::mps {
namespace {

// Each family includes those before it. Counting up also finds families newer than the SDK.
int apple_family(id<MTLDevice> device) {
  constexpr int kNewestConceivable = 99;
  int family = 0;
  while (family < kNewestConceivable &&
         [device supportsFamily:static_cast<MTLGPUFamily>(MTLGPUFamilyApple1 + family)]) {
    ++family;
  }
  return family;
}

std::string macos_version() {
  char version[32] = {};
  size_t length = sizeof version - 1;
  return sysctlbyname("kern.osproductversion", version, &length, nullptr, 0) == 0 ? version : "";
}

}  // namespace

std::optional<DeviceFacts> device_facts() {
  @autoreleasepool {
    // Apple silicon has one GPU. MTLCreateSystemDefaultDevice would need CoreGraphics.
    NSArray<id<MTLDevice>>* devices = MTLCopyAllDevices();
    if (devices.count == 0) return std::nullopt;
    id<MTLDevice> device = devices[0];
    return DeviceFacts{device.name.UTF8String, macos_version(), apple_family(device),
                       device.maxBufferLength, device.recommendedMaxWorkingSetSize};
  }
}

}  // namespace torch_tiled::mps
