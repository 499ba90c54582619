// Our own declarations of the few Metal names that the module uses. A real build uses Apple's.
#pragma once

#import <Foundation/Foundation.h>

enum MTLGPUFamily : NSInteger { MTLGPUFamilyApple1 = 1001 };
enum MTLCommandBufferStatus : NSUInteger { MTLCommandBufferStatusCompleted = 4 };
enum MTLCommandBufferError : NSUInteger { MTLCommandBufferErrorOutOfMemory = 8 };

@protocol MTLComputeCommandEncoder <NSObject>
- (void)endEncoding;
@end

@protocol MTLCommandBuffer <NSObject>
- (id<MTLComputeCommandEncoder>)computeCommandEncoder;
- (void)commit;
- (void)waitUntilCompleted;
@property(readonly) MTLCommandBufferStatus status;
@property(readonly) NSError* error;
@end

@protocol MTLCommandQueue <NSObject>
- (id<MTLCommandBuffer>)commandBuffer;
@end

@protocol MTLDevice <NSObject>
- (BOOL)supportsFamily:(MTLGPUFamily)family;
- (id<MTLCommandQueue>)newCommandQueue;
@property(readonly) NSString* name;
@property(readonly) NSUInteger maxBufferLength;
@property(readonly) unsigned long long recommendedMaxWorkingSetSize;
@end

@protocol MTLBuffer <NSObject>
@property(readonly) id<MTLDevice> device;
@end

extern "C" NSArray<id<MTLDevice>>* MTLCopyAllDevices() __attribute__((ns_returns_retained));
