// Our own declarations of the few MPS names that the module uses. A real build uses Apple's.
#pragma once

#include <Availability.h>
#import <Metal/Metal.h>

enum MPSDataType : unsigned {
  MPSDataTypeFloat32 = 0x10000020,
  MPSDataTypeFloat16 = 0x10000010,
  MPSDataTypeBFloat16 API_AVAILABLE(macos(14.0)) = 0x90000010,
};

typedef NSArray<NSNumber*> MPSShape;

@interface MPSNDArrayDescriptor : NSObject
+ (instancetype)descriptorWithDataType:(MPSDataType)dataType shape:(MPSShape*)shape;
- (void)transposeDimension:(NSUInteger)first withDimension:(NSUInteger)second;
#if __MAC_OS_X_VERSION_MAX_ALLOWED >= 150000
@property(readwrite, nonatomic) BOOL preferPackedRows API_AVAILABLE(macos(15.0));
#endif
@end

@interface MPSNDArray : NSObject
#if __MAC_OS_X_VERSION_MAX_ALLOWED >= 150000
- (instancetype)initWithBuffer:(id<MTLBuffer>)buffer
                        offset:(NSUInteger)offset
                    descriptor:(MPSNDArrayDescriptor*)descriptor API_AVAILABLE(macos(15.0));
#endif
@end

@interface MPSNDArrayMultiaryKernel : NSObject
- (instancetype)initWithDevice:(id<MTLDevice>)device sourceCount:(NSUInteger)count;
#if __MAC_OS_X_VERSION_MAX_ALLOWED >= 150000
- (void)encodeToCommandEncoder:(id<MTLComputeCommandEncoder>)encoder
                 commandBuffer:(id<MTLCommandBuffer>)commandBuffer
                  sourceArrays:(NSArray<MPSNDArray*>*)sourceArrays
              destinationArray:(MPSNDArray*)destination API_AVAILABLE(macos(15.0));
#endif
@end

@interface MPSNDArrayMatrixMultiplication : MPSNDArrayMultiaryKernel
@end
