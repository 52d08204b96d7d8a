// A stand-in for the interpreter, so that exported code can be compiled and run without TFLite Micro.
// It computes nothing: each run appends its inputs to inputs.bin and reads its outputs from outputs.bin.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

enum TfLiteStatus { kTfLiteOk, kTfLiteError };

struct TfLiteTensor {
  union {
    void* data;
    int8_t* int8;
  } data;
  size_t bytes;
};

namespace tflite {

inline const void* GetModel(const void* data) { return data; }

class MicroInterpreter {
 public:
  template <class Resolver>
  MicroInterpreter(const void* model, const Resolver&, uint8_t*, size_t) : model_(static_cast<const char*>(model)) {}

  TfLiteStatus AllocateTensors() {
    for (size_t i = 0; i < kCount; ++i) tensors_[i] = {{std::calloc(Bytes(i), 1)}, Bytes(i)};
    inputs_ = std::fopen("inputs.bin", "wb");
    outputs_ = std::fopen("outputs.bin", "rb");
    const bool is_aligned = reinterpret_cast<uintptr_t>(model_) % 16 == 0;
    return is_aligned && std::memcmp(model_ + 4, "TFL3", 4) == 0 ? kTfLiteOk : kTfLiteError;
  }

  TfLiteStatus Invoke() {
    for (size_t i = 0; i < kCount; ++i) {
      void* data = tensors_[i].data.data;
      const size_t done = i < STUB_INPUTS ? std::fwrite(data, 1, Bytes(i), inputs_) : std::fread(data, 1, Bytes(i), outputs_);
      if (done != Bytes(i)) return kTfLiteError;
    }
    return kTfLiteOk;
  }

  TfLiteStatus Reset() { return std::puts("Reset") < 0 ? kTfLiteError : kTfLiteOk; }
  TfLiteTensor* input(size_t i) { return &tensors_[i]; }
  TfLiteTensor* output(size_t i) { return &tensors_[STUB_INPUTS + i]; }

 private:
  static const size_t kCount = STUB_TENSORS;

  static size_t Bytes(size_t i) {
    const size_t bytes[] = {STUB_BYTES};
    return bytes[i];
  }

  const char* model_;
  TfLiteTensor tensors_[kCount];
  std::FILE* inputs_ = nullptr;
  std::FILE* outputs_ = nullptr;
};

}  // namespace tflite
