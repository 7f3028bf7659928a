// How each weight format becomes float16 operands. The macro DECODER names one of them.
//
// A decoder only does what is exact in float16, apart from int4's documented rounding. Any other
// scale multiplies float32 sums, where it can neither overflow nor become subnormal.
//
// A decoder has:
//   Octet                        the codes of eight neighbouring inputs of one column;
//   Reader                       how a lane gets its column's record, as readers.cuh describes;
//   decode(octet, record, nth)   the `nth` eight weights of a step, as four pairs in order;
// and whatever it does differently from `Defaults`.
#pragma once
#include "e4m3.cuh"
#include "qpn/readers.cuh"

struct Defaults {
  // What `decode` leaves out of every weight.
  static constexpr float kUnit = 1;

  // Whether it also leaves out a group's scale, which must then multiply the sums of each step.
  static constexpr bool kScalesSums = false;
  static float sum_scale(u32 record) { return 1; }

  // A group's record, from its `kScaleBytes` bytes of the weight's scales and its zero point.
  static constexpr int kScaleBytes = RECORD_BYTES;
  static u32 record_of(u32 scales, u32 zero) { return scales; }
};

// The bit offset of a 4-bit code in its word. Neighbours are 16 bits apart, so that one mask
// exposes a pair. Wider codes stay in order.
constexpr int shift_of(int input) { return input % 2 * 16 + input / 2 * 4; }

// Eight E2M1 values times 2^-14, by moving their bits as e4m3.cuh does. The even and the odd
// nibbles first become the high bytes.
inline uint4 widen_e2m1(u32 word) {
  constexpr u32 kSigns = 0x80808080, kMagnitudes = 0x0e0e0e0e, kHighBytes = 0xff00ff00;
  const u32 even = keep_and_set(word << 4, kSigns, word << 1 & kMagnitudes);
  const u32 odd = keep_and_set(word, kSigns, word >> 3 & kMagnitudes);
  return {__byte_perm(even, 0, 0x2404), __byte_perm(odd, 0, 0x2404),
          even & kHighBytes, odd & kHighBytes};
}

struct Dense : Defaults {
  using Octet = uint4;
  using Reader = NoReader;

  static uint4 decode(uint4 values, u32, int) { return values; }
};

struct Fp8 : Defaults {
  using Octet = uint2;
  using Reader = NoReader;
  static constexpr float kUnit = kE4m3Unit;

  static uint4 decode(uint2 codes, u32, int) { return widen_e4m3(codes); }
};

// A record is the group's float32 scale.
struct Fp8Block : Fp8 {
  using Reader = PlainReader<u32>;
  static constexpr bool kScalesSums = true;

  static float sum_scale(u32 record) { return __uint_as_float(record); }
};

// A record is the step's E8M0 scale, which is a float32's exponent.
struct Mxfp4 : Defaults {
  using Octet = u32;
  using Reader = PlainReader<u8>;
  static constexpr float kUnit = 0x1p14f;
  static constexpr bool kScalesSums = true;

  static float sum_scale(u32 record) { return __uint_as_float(record << 23); }
  static uint4 decode(u32 codes, u32, int) { return widen_e2m1(codes); }
};

// A record is the step's two E4M3 block scales. Times 2^7 they are normal float16 values, and
// their products with the codes have at most 6 bits, of which the last is worth 2^-17 or more.
struct Nvfp4 : Defaults {
  using Octet = u32;
  using Reader = PlainReader<u16>;
  static constexpr float kUnit = 0x1p7f;

  static uint4 decode(u32 codes, u32 record, int nth) {
    constexpr u32 k32768 = 0x78007800;
    const u32 both = Float16::multiply(widen_e4m3(record, 0), k32768);
    const u32 scale = nth < 2 ? both_low(both) : both_high(both);
    const uint4 pairs = widen_e2m1(codes);
    return {Float16::multiply(pairs.x, scale), Float16::multiply(pairs.y, scale),
            Float16::multiply(pairs.z, scale), Float16::multiply(pairs.w, scale)};
  }
};

// A record is a float16 scale, and then a float16 bias or a byte with the zero point.
struct Int4 : Defaults {
  using Octet = u32;
  using Reader = Int4Reader;
  static constexpr int kScaleBytes = 2;

  static u32 record_of(u32 scale, u32 zero) {
    return RECORD_BYTES == 4 ? with_bias(scale | zero << 16) : scale | zero << 16;
  }

  // h(code * scale + bias), rounded once.
  static uint4 decode(u32 word, u32 record, int) {
    const auto pair = [=](u32 bits, u32 nibbles, u32 offset) {
      const u32 codes = Float16::subtract(keep_and_set(bits, nibbles, offset), offset);
      return Float16::multiply_add(codes, both_low(record), both_high(record));
    };
    return {pair(word, 0x000f000f, k1024), pair(word, 0x00f000f0, k64),
            pair(word >> 8, 0x000f000f, k1024), pair(word >> 8, 0x00f000f0, k64)};
  }
};

using Decoder = DECODER;
