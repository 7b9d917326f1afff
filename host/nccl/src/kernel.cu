// One tree of a fused step, with the bits of det-pipeline's `arithmetic`. It includes nothing, so that NVRTC needs no
// headers and a host compiler takes it too. It must never be built with fast math, which flushes subnormals.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

enum Type { F64, F32, F16, BF16, I8, I16, I32, I64, U8, U16, U32, U64 };
enum Op { SUM, MEAN, MIN, MAX };
enum { MOST_OPERANDS = 64, MOST_DEPTH = 33 };

// `Tree` in kernel.rs has the same layout.
struct Tree {
    u64 sources[MOST_OPERANDS];
    u64 target;
    u64 len;
    // What the result is divided by if it is a mean, or 0 for a partial sum.
    u64 leaves;
    u32 operands;
    u8 source_type, partial_type, target_type, op;
    u8 merges[MOST_OPERANDS];
};

template <class To, class From> __device__ static To cast(From from) {
    union { From from; To to; } both;
    both.from = from;
    return both.to;
}

template <class T> __device__ static T &at(u64 address, u64 index) { return ((T *)address)[index]; }

__device__ static u32 shift_to_nearest(u32 bits, u32 shift) {
    return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

// The value of the bits of an f32, an f16 or a bf16.
__device__ static float widen(u32 bits, u8 type) {
    if (type != F16) return cast<float>(type == BF16 ? bits << 16 : bits);
    u32 magnitude = bits & 0x7fff;
    u32 wide = magnitude >= 0x7c00   ? 0x7f800000 | magnitude << 13
               : magnitude >= 0x0400 ? (magnitude << 13) + ((127 - 15) << 23)
                                     : cast<u32>((float)magnitude * (1.0f / (1 << 24)));
    return cast<float>(wide | (bits & 0x8000) << 16);
}

// The bits of the nearest f32, f16 or bf16, ties to even. Every NaN becomes the promised one.
__device__ static u32 narrow(float value, u8 type) {
    u32 bits = cast<u32>(value);
    u32 magnitude = bits & 0x7fffffff;
    if (magnitude > 0x7f800000) return type == F16 ? 0x7e00 : type == BF16 ? 0x7fc0 : 0x7fc00000;
    if (type != F16) return type == BF16 ? shift_to_nearest(bits, 16) : bits;
    // The last place of 0.5 is f16's smallest subnormal, so the last case rounds by adding.
    u32 rounded = magnitude >= 0x47800000   ? 0x7c00
                  : magnitude >= 0x38800000 ? shift_to_nearest(magnitude - ((127 - 15) << 23), 13)
                                            : cast<u32>(cast<float>(magnitude) + 0.5f) - cast<u32>(0.5f);
    return rounded | (bits >> 16 & 0x8000);
}

// IEEE 754-2019's minimum or maximum: a NaN wins, and of two zeros the negative one is smaller.
template <class Bits, class T> __device__ static T choose(T a, T b, u8 op) {
    if (a != a || b != b) return a + b;
    bool is_less = a < b || (a == b && cast<Bits>(a) > cast<Bits>(b));
    return is_less == (op == MIN) ? a : b;
}

struct Doubles {
    typedef double Value;
    __device__ static double load(const Tree &, u64 address, u64 index) { return at<double>(address, index); }
    __device__ static double combine(const Tree &tree, double a, double b) {
        return tree.op <= MEAN ? a + b : choose<u64>(a, b, tree.op);
    }
    __device__ static void store(const Tree &tree, u64 index, double sum) {
        u64 bits = cast<u64>(tree.op == MEAN && tree.leaves ? sum / (double)tree.leaves : sum);
        at<u64>(tree.target, index) = bits << 1 > 0x7ffull << 53 ? 0x7ff8ull << 48 : bits;
    }
};

// f32 has over twice the digits of f16 and bf16, so adding there and rounding again is exact rounding.
struct Floats {
    typedef float Value;
    __device__ static float load(const Tree &tree, u64 address, u64 index) {
        return widen(tree.source_type == F32 ? at<u32>(address, index) : at<u16>(address, index), tree.source_type);
    }
    __device__ static float combine(const Tree &tree, float a, float b) {
        if (tree.op > MEAN) return choose<u32>(a, b, tree.op);
        return widen(narrow(a + b, tree.partial_type), tree.partial_type);
    }
    __device__ static void store(const Tree &tree, u64 index, float sum) {
        if (tree.op == MEAN && tree.leaves) {
            double exact = (double)sum / (double)tree.leaves;
            sum = (float)exact;
            // Rounding to nearest twice can land on the wrong side of a tie, so a narrower result rounds to odd first.
            if (tree.target_type != F32 && (sum < exact || sum > exact)) {
                bool is_too_large = (sum > exact) == (exact > 0);
                sum = cast<float>((cast<u32>(sum) - is_too_large) | 1);
            }
        }
        u32 bits = narrow(sum, tree.target_type);
        if (tree.target_type == F32) at<u32>(tree.target, index) = bits;
        else at<u16>(tree.target, index) = (u16)bits;
    }
};

// Sums wrap, so their low bits are right in any width.
struct Integers {
    typedef u64 Value;
    __device__ static u64 load(const Tree &tree, u64 address, u64 index) {
        switch (tree.source_type) {
        case I8: return (u64)(signed char)at<u8>(address, index);
        case I16: return (u64)(short)at<u16>(address, index);
        case I32: return (u64)(int)at<u32>(address, index);
        case U8: return at<u8>(address, index);
        case U16: return at<u16>(address, index);
        case U32: return at<u32>(address, index);
        default: return at<u64>(address, index);
        }
    }
    __device__ static u64 combine(const Tree &tree, u64 a, u64 b) {
        bool is_less = tree.source_type <= I64 ? (long long)a < (long long)b : a < b;
        return tree.op == SUM ? a + b : is_less == (tree.op == MIN) ? a : b;
    }
    __device__ static void store(const Tree &tree, u64 index, u64 sum) {
        switch (tree.target_type) {
        case I8: case U8: at<u8>(tree.target, index) = (u8)sum; break;
        case I16: case U16: at<u16>(tree.target, index) = (u16)sum; break;
        case I32: case U32: at<u32>(tree.target, index) = (u32)sum; break;
        default: at<u64>(tree.target, index) = sum;
        }
    }
};

// One thread reads all of an element before it writes it, so the target may be one of the operands.
template <class Kind> __device__ static void reduce(const Tree &tree, u64 index) {
    typename Kind::Value below[MOST_DEPTH];
    typename Kind::Value top = Kind::load(tree, tree.sources[0], index);
    u32 depth = 0;
    for (u32 operand = 1; operand < tree.operands; operand++) {
        below[depth++] = top;
        top = Kind::load(tree, tree.sources[operand], index);
        for (u32 merge = 0; merge < tree.merges[operand]; merge++) top = Kind::combine(tree, below[--depth], top);
    }
    Kind::store(tree, index, top);
}

extern "C" __global__ void shardwright_tree(const Tree tree) {
    u64 threads = (u64)gridDim.x * blockDim.x;
    for (u64 index = (u64)blockIdx.x * blockDim.x + threadIdx.x; index < tree.len; index += threads) {
        if (tree.partial_type == F64) reduce<Doubles>(tree, index);
        else if (tree.partial_type <= BF16) reduce<Floats>(tree, index);
        else reduce<Integers>(tree, index);
    }
}
