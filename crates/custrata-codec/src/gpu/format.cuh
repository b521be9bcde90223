// The packed format. It must match `format.rs`.

#define MAGIC 0x314b5043u
#define HEADER_BYTES 16u
#define ENTRY_BYTES 16u
#define BLOCK_BYTES 8192u
// Blocks hold multiples of this. The rest of an object is its tail.
#define GRANULE 64u
// A warp's worth of 16-byte vectors.
#define ROW_BYTES 512u

enum Type : u32 { BYTES, INT8, INT16, INT32, INT64, F16, BF16, F32, F64 };

// The last byte of an entry. Any value under `REPEATED` is the float code's count of literals.
enum Tag : u32 { REPEATED = 0xf0, STORED, OFFSETS, DELTAS };

// The most symbols that escape from each level of the float code.
#define MOST_ESCAPES 4080u
#define MOST_SECOND_ESCAPES 2048u
#define MOST_LITERALS ((REPEATED - 1) * 8)

INLINE bool is_integer(u32 type) { return type >= INT8 && type <= INT64; }
INLINE bool is_float(u32 type) { return type >= F16 && type <= F64; }

// The base 2 logarithm of an element's bytes.
INLINE u32 log_size(u32 type) { return 0x32113210u >> (type - INT8) % 8 * 4 & 3; }

INLINE u32 round_up(u32 value, u32 unit) { return (value + unit - 1) / unit * unit; }

struct __align__(16) Entry {
    // Where the block's payload starts in the packed bytes, in units of 8.
    u32 start;
    u32 words[3];

    INLINE static Entry of(Tag tag, u64 base, u32 width) {
        return {0, {(u32)base, (u32)(base >> 32), width | tag << 24}};
    }

    INLINE u32 tag() const { return words[2] >> 24; }
    INLINE u64 base() const { return words[0] | (u64)words[1] << 32; }
    INLINE u32 width() const { return words[2] & 0xff; }
    // The symbols that escape from a level of the float code, with their padding.
    INLINE u32 escapes(u32 level) const { return (words[level] >> 24) * (level < 2 ? 16 : 8); }
};

// Where the parts of a float block's payload start, after its planes of whole bytes.
struct FloatLayout {
    u32 octets, codes[3], bit_planes, padding, literals, end;

    INLINE FloatLayout(Entry entry, u32 type, u32 bytes) {
        octets = bytes / 8 >> log_size(type);
        codes[0] = bytes - octets * 8;
        codes[1] = codes[0] + octets * 2;
        codes[2] = codes[1] + entry.escapes(0) / 4;
        bit_planes = codes[2] + entry.escapes(1) / 4;
        padding = bit_planes + (type == F16 ? octets * 3 : 0);
        literals = round_up(padding, 8);
        end = literals + entry.escapes(2);
    }
};

// The words of each lane's bit stream in an integer block.
INLINE u32 stream_words(u32 width, u32 type, u32 bytes) {
    return (round_up(bytes, ROW_BYTES) / WARP >> log_size(type)) * width + 31 >> 5;
}

INLINE bool is_valid(Entry entry, u32 type) {
    u32 tag = entry.tag();
    if (tag < REPEATED) return is_float(type) && entry.escapes(1) <= MOST_SECOND_ESCAPES;
    if (tag < OFFSETS) return true;
    return tag <= DELTAS && is_integer(type) && entry.width() <= 8u << log_size(type);
}

INLINE u32 payload_bytes(Entry entry, u32 type, u32 bytes) {
    u32 tag = entry.tag();
    if (tag < REPEATED) return FloatLayout(entry, type, bytes).end;
    if (tag < OFFSETS) return tag == STORED ? bytes : 0;
    return stream_words(entry.width(), type, bytes) * WARP * 4 + (tag == DELTAS ? 8 : 0);
}
