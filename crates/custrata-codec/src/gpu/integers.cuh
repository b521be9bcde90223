// The integer code. Each lane takes one 16-byte vector of every row, and has a bit stream of its
// own, whose words alternate with the other lanes'.

// A vector of elements of type `T`, which are worked on as `Wide`, and compared as `Signed`.
template <class T, class Wide, class Signed>
struct Integers {
    static constexpr u32 BITS = sizeof(T) * 8, COUNT = 16 / sizeof(T);
    // Narrow elements go through the bit stream a word's worth at a time.
    static constexpr u32 PER_WORD = BITS < 32 ? 32 / BITS : 1;
    static constexpr bool HAS_DELTAS = BITS > 8;

    Wide values[COUNT];

    INLINE void load(const u8* from) {
        uint4 vector = *(const uint4*)from;
        u32 words[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
        for (u32 i = 0; i < COUNT; ++i)
            if constexpr (BITS == 64) values[i] = words[2 * i] | (u64)words[2 * i + 1] << 32;
            else values[i] = words[i / PER_WORD] >> i % PER_WORD * BITS;
    }

    INLINE void store(u8* to) const {
        u32 words[4] = {};
#pragma unroll
        for (u32 i = 0; i < COUNT; ++i)
            if constexpr (BITS == 64) words[2 * i] = values[i], words[2 * i + 1] = values[i] >> 32;
            else words[i / PER_WORD] |= (u32)(T)values[i] << i % PER_WORD * BITS;
        *(uint4*)to = {words[0], words[1], words[2], words[3]};
    }

    // The least and the greatest of some differences, which wrap.
    struct Range {
        // Shifted to the top, where a narrow element's sign is the word's.
        static constexpr u32 SHIFT = sizeof(Wide) * 8 - BITS;
        Signed least, most;

        INLINE Range(Wide first) : least(first << SHIFT), most(least) {}

        INLINE void add(Wide difference) {
            least = min(least, (Signed)(difference << SHIFT));
            most = max(most, (Signed)(difference << SHIFT));
        }

        INLINE Entry entry(Tag tag, Wide origin) const {
            Wide low = warp_min(least), high = warp_max(most);
            return Entry::of(tag, (T)(origin + (low >> SHIFT)), 64 - __clzll(high - low >> SHIFT));
        }
    };

    INLINE static Entry choose(const u8* raw, u32 type, u32 bytes) {
        Wide first = *(const T*)raw, step = ((const T*)raw)[1] - first;
        Range offsets(0), deltas(step);
#pragma unroll 2
        for (u32 at = lane() * 16; at < bytes; at += ROW_BYTES) {
            Integers vector;
            vector.load(raw + at);
            Wide before = HAS_DELTAS && at ? ((const T*)(raw + at))[-1] : first - step;
#pragma unroll
            for (Wide value : vector.values) {
                offsets.add(value - first);
                deltas.add(value - before);
                before = value;
            }
        }
        Entry plain = offsets.entry(OFFSETS, first);
        if (!HAS_DELTAS) return plain;
        Entry summed = deltas.entry(DELTAS, 0);
        bool is_smaller = payload_bytes(summed, type, bytes) < payload_bytes(plain, type, bytes);
        return is_smaller ? summed : plain;
    }

    struct Writer {
        u32* to;
        u32 held, used;

        // Takes up to 32 bits.
        INLINE void put(u32 bits, u32 count) {
            held |= bits << used;
            if (used + count >= 32) {
                *to = held;
                to += WARP;
                held = __funnelshift_l(bits, 0, used);
            }
            used = (used + count) % 32;
        }
    };

    INLINE static void encode(Entry entry, const u8* raw, u32 bytes, u8* payload) {
        bool is_deltas = HAS_DELTAS && entry.tag() == DELTAS;
        u32 width = entry.width();
        Wide base = entry.base(), origin = (T)(*(const T*)raw - base);
        if (is_deltas) {
            if (lane() == 0) *(u64*)payload = origin;
            payload += 8;
        }
        Writer writer = {(u32*)payload + lane(), 0, 0};
#pragma unroll 1
        for (u32 at = lane() * 16; at < round_up(bytes, ROW_BYTES); at += ROW_BYTES) {
            Integers vector = {};
            if (at < bytes) {
                vector.load(raw + at);
                Wide before = !is_deltas ? 0 : at ? ((const T*)(raw + at))[-1] : origin;
#pragma unroll
                for (Wide& value : vector.values) {
                    Wide offset = (T)(value - before - base);
                    if (is_deltas) before = value;
                    value = offset;
                }
            }
#pragma unroll
            for (u32 i = 0; i < COUNT; i += PER_WORD) {
                Wide bits = 0;
#pragma unroll
                for (u32 k = 0; k < PER_WORD; ++k) bits |= vector.values[i + k] << k * width;
                writer.put(bits, min(width * PER_WORD, 32u));
                if constexpr (BITS == 64)
                    if (width > 32) writer.put(bits >> 32, width - 32);
            }
        }
        if (writer.used) *writer.to = writer.held;
    }

    struct Reader {
        const u32* from;
        u32 left, low, high, used;

        INLINE void advance() {
            low = high;
            if (left) high = *from, from += WARP, --left;
        }

        // Gives up to 32 bits, below some that follow them.
        INLINE u32 take(u32 count) {
            u32 bits = __funnelshift_r(low, high, used);
            used += count;
            if (used >= 32) used -= 32, advance();
            return bits;
        }
    };

    INLINE static void decode(Entry entry, u32 type, const u8* payload, u8* raw, u32 bytes) {
        bool is_deltas = HAS_DELTAS && entry.tag() == DELTAS;
        u32 width = entry.width();
        Wide base = entry.base(), mask = width < 64 ? (1ull << width) - 1 : ~0ull, before = 0;
        if (is_deltas) before = *(const u64*)payload, payload += 8;
        Reader reader = {(const u32*)payload + lane(), stream_words(width, type, bytes), 0, 0, 0};
        reader.advance();
        reader.advance();
#pragma unroll 1
        for (u32 at = lane() * 16; at < round_up(bytes, ROW_BYTES); at += ROW_BYTES) {
            Integers vector;
#pragma unroll
            for (u32 i = 0; i < COUNT; i += PER_WORD) {
                Wide bits = reader.take(min(width * PER_WORD, 32u));
                if constexpr (BITS == 64)
                    if (width > 32) bits |= (u64)reader.take(width - 32) << 32;
#pragma unroll
                for (u32 k = 0; k < PER_WORD; ++k)
                    vector.values[i + k] = base + (bits >> k * width & mask);
            }
            if (is_deltas) {
#pragma unroll
                for (u32 i = 1; i < COUNT; ++i) vector.values[i] += vector.values[i - 1];
                Wide own = vector.values[COUNT - 1], sum = prefix_sum(own);
#pragma unroll
                for (Wide& value : vector.values) value += before + sum - own;
                before += from_last_lane(sum);
            }
            if (at < bytes) vector.store(raw + at);
        }
    }
};

#define FOR_INTEGER_TYPE(type, call)                 \
    (type == INT8    ? Integers<u8, u32, int>::call  \
     : type == INT16 ? Integers<u16, u32, int>::call \
     : type == INT32 ? Integers<u32, u32, int>::call \
                     : Integers<u64, u64, long long>::call)
