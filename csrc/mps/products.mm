#import <Foundation/Foundation.h>
#import <Metal/Metal.h>
#import <MetalPerformanceShaders/MetalPerformanceShaders.h>

#include <exception>
#include <new>
#include <stdexcept>

#include "mps/gpu.h"
#include "mps/macos15.h"

namespace torch_tiled::mps {
namespace {

std::runtime_error failure(const std::string& what, NSString* detail) {
  return std::runtime_error(detail ? what + ": " + detail.UTF8String : what);
}

API_AVAILABLE(macos(15.0))
MPSDataType data_type(Element element) {
  if (element == Element::kFloat32) return MPSDataTypeFloat32;
  return element == Element::kFloat16 ? MPSDataTypeFloat16 : MPSDataTypeBFloat16;
}

API_AVAILABLE(macos(15.0))
MPSNDArray* wrap(void* buffer, Element element, const Array& array) {
  const std::vector<uint64_t>& axes = array.shape;
  MPSShape* shape =
      axes.size() == 2 ? @[ @(axes[0]), @(axes[1]) ] : @[ @(axes[0]), @(axes[1]), @(axes[2]) ];
  MPSNDArrayDescriptor* descriptor = [MPSNDArrayDescriptor descriptorWithDataType:data_type(element)
                                                                            shape:shape];
  descriptor.preferPackedRows = YES;
  // Here dimensions count from the fastest, unlike in `shape`.
  if (array.transposed) [descriptor transposeDimension:0 withDimension:1];
  return [[MPSNDArray alloc] initWithBuffer:(__bridge id<MTLBuffer>)buffer
                                     offset:array.byte_offset
                                 descriptor:descriptor];
}

API_AVAILABLE(macos(15.0))
void encode_and_wait(const Buffers& buffers, Element element,
                     const std::vector<Multiplication>& multiplications) {
  id<MTLDevice> device = ((__bridge id<MTLBuffer>)buffers.result).device;
  static id<MTLCommandQueue> queue = [device newCommandQueue];
  MPSNDArrayMatrixMultiplication* product =
      [[MPSNDArrayMatrixMultiplication alloc] initWithDevice:device sourceCount:2];
  id<MTLCommandBuffer> commands = [queue commandBuffer];
  if (!product || !commands) throw failure("Metal could not start a matrix product", nil);

  id<MTLComputeCommandEncoder> encoder = [commands computeCommandEncoder];
  NSString* refusal = nil;
  @try {
    for (const Multiplication& step : multiplications) {
      // A literal that holds nil raises, so an operand that could not be wrapped is caught too.
      NSArray<MPSNDArray*>* arrays = @[
        wrap(buffers.left, element, step.left), wrap(buffers.right, element, step.right),
        wrap(buffers.result, element, step.result)
      ];
      [product encodeToCommandEncoder:encoder
                        commandBuffer:commands
                         sourceArrays:@[ arrays[0], arrays[1] ]
                     destinationArray:arrays[2]];
    }
  } @catch (NSException* exception) {
    refusal = exception.description;
  }
  [encoder endEncoding];  // Even after a refusal: releasing an open encoder aborts the process.
  if (refusal) throw failure("Metal refused a matrix product", refusal);
  [commands commit];
  [commands waitUntilCompleted];

  if (commands.status == MTLCommandBufferStatusCompleted) return;
  if (commands.error.code == NSInteger{MTLCommandBufferErrorOutOfMemory}) throw std::bad_alloc();
  throw failure("a matrix product failed on the GPU", commands.error.localizedDescription);
}

}  // namespace

bool can_multiply() {
  if (@available(macOS 15.0, *)) return true;
  return false;
}

void multiply(const Buffers& buffers, Element element,
              const std::vector<Multiplication>& multiplications) {
  if (@available(macOS 15.0, *)) {
    // An exception that passed through the pool would leave it undrained.
    std::exception_ptr error;
    @autoreleasepool {
      try {
        encode_and_wait(buffers, element, multiplications);
      } catch (const std::exception&) {
        error = std::current_exception();
      }
    }
    if (error) std::rethrow_exception(error);
  } else {
    throw std::runtime_error("the in-place matrix product needs macOS 15");
  }
}

}  // namespace torch_tiled::mps
