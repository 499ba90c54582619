// Public API of macOS 15 that older SDKs do not declare. With these, a module built against the
// macOS 14 SDK has the route too, and uses it once the Mac is upgraded.
#pragma once

#include <Availability.h>
#import <MetalPerformanceShaders/MetalPerformanceShaders.h>

#if __MAC_OS_X_VERSION_MAX_ALLOWED < 150000

@interface MPSNDArrayDescriptor (TorchTiledMacOS15)
@property(readwrite, nonatomic) BOOL preferPackedRows API_AVAILABLE(macos(15.0));
@end

@interface MPSNDArray (TorchTiledMacOS15)
- (instancetype)initWithBuffer:(id<MTLBuffer>)buffer
                        offset:(NSUInteger)offset
                    descriptor:(MPSNDArrayDescriptor*)descriptor API_AVAILABLE(macos(15.0));
@end

@interface MPSNDArrayMultiaryKernel (TorchTiledMacOS15)
- (void)encodeToCommandEncoder:(id<MTLComputeCommandEncoder>)encoder
                 commandBuffer:(id<MTLCommandBuffer>)commandBuffer
                  sourceArrays:(NSArray<MPSNDArray*>*)sourceArrays
              destinationArray:(MPSNDArray*)destination API_AVAILABLE(macos(15.0));
@end

#endif
