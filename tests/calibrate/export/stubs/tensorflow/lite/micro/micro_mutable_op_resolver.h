// A stand-in for the resolver: it prints each operator that is added, and refuses one too many.
#pragma once

#include "tensorflow/lite/micro/micro_interpreter.h"

#define STUB_OPERATOR(name) \
  TfLiteStatus Add##name() { return std::puts(#name) >= 0 && ++count_ <= capacity ? kTfLiteOk : kTfLiteError; }

namespace tflite {

template <unsigned capacity>
class MicroMutableOpResolver {
 public:
  STUB_OPERATOR(Add)
  STUB_OPERATOR(Conv2D)
  STUB_OPERATOR(DepthwiseConv2D)
  STUB_OPERATOR(Dequantize)
  STUB_OPERATOR(FullyConnected)
  STUB_OPERATOR(Quantize)
  STUB_OPERATOR(Reshape)
  STUB_OPERATOR(UnidirectionalSequenceLSTM)

 private:
  unsigned count_ = 0;
};

}  // namespace tflite
