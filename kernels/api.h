// The requests that dgcn/kernels/native_*.py sends. Every field takes 8 bytes, so that Python can pack them in a row.
#pragma once

#include <cstdint>

namespace dgcn {

using Index = std::int64_t;

// Goes up with every change to this file, so that Python refuses a stale build.
constexpr Index kInterfaceVersion = 4;

enum Status : int { kDone, kOutOfMemory, kBadIndex, kBadBlock, kBadLabel, kBadRequest };

template <class Element>
struct Rows {
  Element* data;
  Index rows, width, stride;

  Element* row(Index index) const { return data + index * stride; }
};
using Matrix = Rows<float>;

// A matrix of float32, or of bfloat16 if it is narrow.
struct Activations {
  char* data;
  Index rows, width, stride, element_bytes;

  bool is_narrow() const { return element_bytes == 2; }
  char* at(Index row, Index column) const { return data + (row * stride + column) * element_bytes; }
};

struct Block {
  const Index* offsets;
  const std::int32_t* columns;
  const float* values;  // null means ones
  Index rows, num_columns, entries;
};

// ReLU mask, bias, addend, ReLU and dropout, in that order. A null pointer leaves its step out.
struct Epilogue {
  Activations relu_mask;
  double relu_mask_scale;
  const float* bias;
  Activations addend;
  Index relu;
  const Index* vertices;
  std::uint64_t key;
  Index threshold, first_feature;
  double survivor_scale;
};

struct Layout;

struct Prepare {
  Block block;
  const std::int32_t *row_keys, *column_keys;
  Layout** layout;
};

// To save, run once with null `data` to learn the size.
struct LayoutBytes {
  Layout** layout;
  char* data;
  Index* size;
};

// Run once with null `columns` to fill `offsets`, then again to fill the rest.
struct Select {
  Block block;
  const Index* rows;
  Index num_rows;
  const std::int32_t* column_map;
  Index num_columns;
  Index* offsets;
  std::int32_t* columns;
  float* values;
};

struct Transpose {
  Block block;
  Index* offsets;
  std::int32_t* columns;
  float* values;
};

struct UsedColumns {
  Block block;
  const Index* rows;
  Index num_rows;
  std::uint8_t* used;
};

// The operands of a sparse product.
struct Multiply {
  Activations x, out;
  const float *column_scale, *row_scale;
  Index accumulate;
  const float* diagonal;
  const Index* diagonal_rows;
  Epilogue epilogue;
};

struct MultiplyLayout {
  const Layout* layout;
  Multiply operands;
};

struct MultiplyBlock {
  Block block;
  Multiply operands;
};

// A block in an order of its own, with the matrix row that each of its rows and columns stands for.
struct Neighbours {
  Block block;
  const Index *rows, *columns;
};

// An entry is kept where the noise of its row's and its column's words is below `kept`. Null words keep all.
struct EdgeMask {
  const std::uint32_t *row_words, *column_words;
  Index kept;
};

// Run twice, like Select.
struct Thin {
  Block block;
  EdgeMask mask;
  Index* offsets;
  std::int32_t* columns;
  float* values;
};

enum Score : Index { kAdditive, kRectified, kDot };
enum Pass : Index { kForward, kByDestination, kBySource };

// By source, the neighbours and the mask are transposed.
struct Attend {
  Neighbours neighbours;
  Pass pass;
  Score score;
  Index heads;
  double slope;
  const float* vector;
  EdgeMask dropout;
  double survivor_scale;
  Matrix queries, keys, values;
  Matrix statistics;  // written forward, and read backward
  Matrix gradient;
  Matrix sums;    // the result, or the values' gradient
  Matrix second;  // the tilted sums, if wanted, or the gradient of the queries or keys
};

struct Maximum {
  Neighbours neighbours;
  Matrix x, out;
};

struct SumTies {
  Neighbours neighbours;
  Matrix own, other, terms, out;  // null terms are ones
};

struct Sample {
  Block block;
  Matrix left, right;
  float* products;
};

struct Contains {
  Block block, sought;
  std::uint8_t* found;
};

struct KeepBest {
  Rows<Index> best;
  Matrix scores;
  const Index* ids;
  Block known;
  Index first_column;
};

struct Linear {
  Activations x, out;
  const float* weight;
  Index output_stride, input_stride;
  Epilogue epilogue;
};

struct Gradients {
  Activations gradient, x;
  float* weight;  // [gradient.width, x.width]
  float* bias;    // may be null
};

struct ColumnSum {
  Activations x;
  float* sums;
};

struct MoveRows {
  Activations from, to;
  const Index* index;
  const float* scale;
};

struct Activate {
  Activations x, out;
  Epilogue epilogue;
};

struct ColumnMoments {
  Activations x;
  double* sums;  // [2, width]: of the values, and of their squares
};

struct Norm {
  const float *weight, *bias;
  const float* moments;  // [2, width]: each column's mean and variance; null if each row goes by its own
  double eps;
};

struct Normalise {
  Activations x, out;
  Norm norm;
  Epilogue activation;
};

struct NormGradients {
  Activations gradient, x, out;  // out may be null
  Norm norm;
  const float* means;  // [2, width]; may be null
  float* sums;         // [2, width]: the gradients of the weight and of the bias
  Epilogue activation, finish;
};

struct CrossEntropy {
  Activations logits, gradient;
  const Index* labels;
  double scale;
  float* loss;
};

struct Quantise {
  Matrix values;
  Rows<std::uint8_t> packed;
  Index bits;
  std::uint64_t key;
};

}  // namespace dgcn
