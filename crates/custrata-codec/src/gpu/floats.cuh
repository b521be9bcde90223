// The float code. A lane works on an octet: eight elements in a row, their eight symbols in two
// words, and their 2-bit codes in 16 bits. The symbols that escape from one level are the input of
// the next, and pass between the two through shared memory.

// What a level may read or write beyond its escapes.
#define SLACK 16u

// One bit for each escape among an octet's codes.
INLINE u32 escapes_in(u32 codes) { return codes & codes >> 1 & 0x5555; }

// Turns a level's codes into symbols.
struct Expander {
    u32 common;
    const u8* escapes;
    u32 available, taken;

    // Four symbols, from codes in the low halves of four nibbles and the next four escapes.
    INLINE u32 quad(u32 codes, u32 escaped, u32 next) const {
        // The product counts the escapes so far, so that the nth selects byte 3 + n.
        u32 selector = (codes & 0x3333) + (escaped * 0x1111 & escaped * 7), symbols;
        // `__byte_perm` would mask the selector first.
        asm("prmt.b32 %0, %1, %2, %3;" : "=r"(symbols) : "r"(common), "r"(next), "r"(selector));
        return symbols;
    }

    INLINE uint2 octet(u32 codes) {
        u32 escaped = escapes_in(codes), own = __popc(escaped), sum = prefix_sum(own);
        // Only damaged codes ask for more than there is.
        u32 at = min(taken + sum - own, available);
        taken += from_last_lane(sum);
        const uint2* pairs = (const uint2*)(escapes + (at & ~7u));
        uint2 near = pairs[0], far = pairs[1];
        uint3 words = at & 4 ? uint3{near.y, far.x, far.y} : uint3{near.x, near.y, far.x};
        u32 low = __funnelshift_r(words.x, words.y, at * 8);
        u32 high = __funnelshift_r(words.y, words.z, at * 8);
        u32 first = escaped & 0x1111, later = __funnelshift_rc(low, high, __popc(first) * 8);
        return {quad(codes, first, low), quad(codes >> 2, escaped >> 2 & 0x1111, later)};
    }
};

// Turns a level's symbols into codes.
struct Reducer {
    u32 common;
    u8* escapes;
    u32 count;

    // Sets the top bit of each byte that is not the common symbol `index`.
    INLINE u32 differs(u32 symbols, u32 index) const {
        u32 difference = symbols ^ __byte_perm(common, 0, index * 0x1111);
        return (difference & 0x7f7f7f7f) + 0x7f7f7f7f | difference;
    }

    // Four codes, one in each byte.
    INLINE u32 quad(u32 symbols) const {
        u32 a = differs(symbols, 0) & 0x80808080, b = differs(symbols, 1), c = differs(symbols, 2);
        return (a & b) >> 6 | (a & (~b | c)) >> 7;
    }

    INLINE u32 octet(uint2 symbols, bool exists) {
        u32 nibbles = exists ? quad(symbols.x) | quad(symbols.y) << 2 : 0;
        u32 codes = __byte_perm(nibbles | nibbles >> 4, 0, 0x4420);
        u32 escaped = escapes_in(codes), own = __popc(escaped), sum = prefix_sum(own);
        u32 at = count + sum - own;
        count += from_last_lane(sum);
#pragma unroll
        for (u32 i = 0; i < 8; ++i)
            if (escaped & 1 << (i % 4 * 4 + i / 4 * 2))
                escapes[at++] = (i < 4 ? symbols.x : symbols.y) >> i % 4 * 8;
        return codes;
    }

    INLINE void pad(u8 symbol) {
        if (lane() < SLACK) escapes[count + lane()] = symbol;
        __syncwarp();
    }
};

template <Type TYPE>
struct Floats {
    static constexpr u32 SIZE = TYPE == F64 ? 8 : TYPE == F32 ? 4 : 2;
    // Brings the exponent to the top of a word, or its low eight bits if it has more.
    static constexpr u32 ROTATION = TYPE == F64 ? 4 : 1;
    static constexpr u32 SYMBOL_MASK = TYPE == F16 ? 0xf8 : 0xff;
    // The decoder loads this many octets for each lane before it needs the first.
    static constexpr u32 AHEAD = TYPE == BF16 ? 8 : 2;

    // An octet without its symbols: the low halves of its elements, then those of their high
    // halves, and so on down to bytes.
    struct Rest {
        u32 words[2 * SIZE - 2];
        u8 bit_planes[3];

        // Calls `visit` with each pair of words' index and place in the payload.
        template <u32 WIDTH = SIZE / 2, class Visit>
        INLINE static void places(u32 octet, u32 octets, Visit visit) {
            constexpr u32 BELOW = SIZE - 2 * WIDTH;
#pragma unroll
            for (u32 i = 0; i < WIDTH; ++i)
                visit(2 * (BELOW + i), 8 * (BELOW * octets + octet * WIDTH + i));
            if constexpr (WIDTH > 1) places<WIDTH / 2>(octet, octets, visit);
        }

        INLINE void load(const u8* payload, FloatLayout layout, u32 octet) {
            places(octet, layout.octets, [&](u32 index, u32 at) {
                uint2 pair = *(const uint2*)(payload + at);
                words[index] = pair.x, words[index + 1] = pair.y;
            });
#pragma unroll
            for (u32 bit = 0; TYPE == F16 && bit < 3; ++bit)
                bit_planes[bit] = payload[layout.bit_planes + bit * layout.octets + octet];
        }

        INLINE void store(u8* payload, FloatLayout layout, u32 octet) const {
            places(octet, layout.octets, [&](u32 index, u32 at) {
                *(uint2*)(payload + at) = {words[index], words[index + 1]};
            });
#pragma unroll
            for (u32 bit = 0; TYPE == F16 && bit < 3; ++bit)
                payload[layout.bit_planes + bit * layout.octets + octet] = bit_planes[bit];
        }
    };

    // Moves the low `WIDTH` bytes of each element to `rest`, and goes on with the high ones.
    template <u32 WIDTH>
    INLINE static void halve(u32* words, Rest& rest) {
#pragma unroll
        for (u32 i = 0; i < 2 * WIDTH; ++i) {
            u32 a = words[2 * i], b = words[2 * i + 1];
            rest.words[2 * (SIZE - 2 * WIDTH) + i] =
                WIDTH == 4 ? a : __byte_perm(a, b, WIDTH == 2 ? 0x5410 : 0x6420);
            words[i] = WIDTH == 4 ? b : __byte_perm(a, b, WIDTH == 2 ? 0x7632 : 0x7531);
        }
        if constexpr (WIDTH > 1) halve<WIDTH / 2>(words, rest);
    }

    // Undoes `halve`.
    template <u32 WIDTH>
    INLINE static void unite(u32* words, const Rest& rest) {
        if constexpr (WIDTH > 1) unite<WIDTH / 2>(words, rest);
#pragma unroll
        for (int i = 2 * WIDTH - 1; i >= 0; --i) {
            u32 a = rest.words[2 * (SIZE - 2 * WIDTH) + i], b = words[i];
            words[2 * i] = WIDTH == 4 ? a : __byte_perm(a, b, WIDTH == 2 ? 0x5410 : 0x5140);
            words[2 * i + 1] = WIDTH == 4 ? b : __byte_perm(a, b, WIDTH == 2 ? 0x7632 : 0x7362);
        }
    }

    INLINE static uint2 split(const u8* raw, Rest& rest) {
        u32 words[2 * SIZE];
#pragma unroll
        for (u32 i = 0; i < 2 * SIZE; i += 4) {
            uint4 vector = ((const uint4*)raw)[i / 4];
            words[i] = vector.x, words[i + 1] = vector.y;
            words[i + 2] = vector.z, words[i + 3] = vector.w;
        }
#pragma unroll
        for (u32 i = 0; i < 2 * SIZE; ++i)
            if (SIZE < 8 || i % 2) words[i] = __funnelshift_l(words[i], words[i], ROTATION);
        halve<SIZE / 2>(words, rest);
#pragma unroll
        for (u32 bit = 0; TYPE == F16 && bit < 3; ++bit) {
            u32 spread = (words[0] >> bit & 0x01010101) | (words[1] >> bit & 0x01010101) << 4;
            rest.bit_planes[bit] = spread * 0x01020408 >> 24;
        }
        return {words[0] & SYMBOL_MASK * 0x01010101, words[1] & SYMBOL_MASK * 0x01010101};
    }

    INLINE static void join(uint2 symbols, const Rest& rest, u8* raw) {
        u32 words[2 * SIZE] = {symbols.x, symbols.y};
#pragma unroll
        for (u32 bit = 0; TYPE == F16 && bit < 3; ++bit) {
            words[0] |= ((rest.bit_planes[bit] & 15) * 0x00204081 & 0x01010101) << bit;
            words[1] |= ((rest.bit_planes[bit] >> 4) * 0x00204081 & 0x01010101) << bit;
        }
        unite<SIZE / 2>(words, rest);
#pragma unroll
        for (u32 i = 0; i < 2 * SIZE; ++i)
            if (SIZE < 8 || i % 2) words[i] = __funnelshift_r(words[i], words[i], ROTATION);
#pragma unroll
        for (u32 i = 0; i < 2 * SIZE; i += 4)
            ((uint4*)raw)[i / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
    }

    // Sixteen exponents, down from a little above the greatest of a sample, are counted in
    // registers. Only the others need an atomic, for which lanes contend.
    INLINE static void count_symbols(const u8* raw, u32 bytes, u32* counts) {
        constexpr u32 LOW_BITS = TYPE == F16 ? 3 : 0, MASK = SYMBOL_MASK >> LOW_BITS;
        constexpr u32 SHIFT = 24 - ROTATION + LOW_BITS;
        constexpr u64 NIBBLES = 0x0f0f0f0f0f0f0f0f, LOW_BYTES = 0x00ff00ff00ff00ff;
        u32 sample = *(const u32*)(raw + min(lane() * 8 + 4, bytes - 4));
        u32 top = warp_max(sample >> SHIFT & MASK) + 2;
        // A byte for each even distance from the top, and for each odd one.
        u64 even = 0, odd = 0;
#pragma unroll 2
        for (u32 at = lane() * 16; at < bytes; at += ROW_BYTES) {
            uint4 vector = *(const uint4*)(raw + at);
            u32 words[4] = {vector.x, vector.y, vector.z, vector.w};
            u64 nibbles = 0;
#pragma unroll
            for (u32 end = SIZE; end <= 16; end += SIZE) {
                u32 exponent = words[(end - 1) / 4] >> (end % 4 ? SHIFT - 16 : SHIFT);
                u32 distance = top - exponent & MASK;
                if (distance < 16) nibbles += 1ull << distance * 4;
                else atomicAdd(counts + ((exponent & MASK) << LOW_BITS), 1);
            }
            even += nibbles & NIBBLES;
            odd += nibbles >> 4 & NIBBLES;
        }
        u64 own = 0;
#pragma unroll 1
        for (u32 i = 0; i < 4; ++i) {
            u64 sums = from_last_lane(prefix_sum((i % 2 ? odd : even) >> i / 2 * 8 & LOW_BYTES));
            if (lane() % 4 == i) own = sums;
        }
        if (lane() < 16) counts[(top - lane() & MASK) << LOW_BITS] = (u16)(own >> lane() / 4 * 16);
    }

    INLINE static void encode(Reducer& reducer, FloatLayout layout, const u8* raw, u8* payload) {
#pragma unroll 1
        for (u32 octet = lane(); octet < round_up(layout.octets, WARP); octet += WARP) {
            bool exists = octet < layout.octets;
            uint2 symbols = {};
            if (exists) {
                Rest rest;
                symbols = split(raw + octet * 8 * SIZE, rest);
                rest.store(payload, layout, octet);
            }
            u32 codes = reducer.octet(symbols, exists);
            if (exists) ((u16*)(payload + layout.codes[0]))[octet] = codes;
        }
    }

    INLINE static void decode(Expander expander, FloatLayout layout, const u8* payload, u8* raw) {
#pragma unroll 1
        for (u32 first = lane(); first < round_up(layout.octets, WARP); first += AHEAD * WARP) {
            Rest rests[AHEAD];
            u32 codes[AHEAD];
#pragma unroll
            for (u32 i = 0; i < AHEAD; ++i) {
                // Lanes beyond the end repeat the last octet. Only later lanes see their counts.
                u32 octet = min(first + i * WARP, layout.octets - 1);
                codes[i] = ((const u16*)(payload + layout.codes[0]))[octet];
                rests[i].load(payload, layout, octet);
            }
#pragma unroll
            for (u32 i = 0; i < AHEAD; ++i) {
                u32 octet = first + i * WARP;
                uint2 symbols = expander.octet(codes[i]);
                if (octet < layout.octets) join(symbols, rests[i], raw + octet * 8 * SIZE);
            }
        }
    }
};

#define FOR_FLOAT_TYPE(type, call)        \
    (type == BF16  ? Floats<BF16>::call   \
     : type == F16 ? Floats<F16>::call    \
     : type == F32 ? Floats<F32>::call    \
                   : Floats<F64>::call)

// Gives each level the three most frequent symbols that are left, the lesser first among equals.
// `counts` has 256 words.
INLINE Entry choose_floats(const u8* raw, u32 type, u32 bytes, u32* counts) {
    uint4* own = (uint4*)counts + lane() * 2;
    own[0] = own[1] = {};
    __syncwarp();
    FOR_FLOAT_TYPE(type, count_symbols(raw, bytes, counts));
    __syncwarp();
    uint4 low = own[0], high = own[1];
    u32 keys[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (u32 i = 0; i < 8; ++i) keys[i] = keys[i] << 8 | 255 - (lane() * 8 + i);

    Entry entry = {};
    u32 left = bytes >> log_size(type);
    bool fits = true;
#pragma unroll
    for (u32 level = 0; level < 3; ++level) {
#pragma unroll 1
        for (u32 shift = 0; shift < 24; shift += 8) {
            u32 best = 0;
#pragma unroll
            for (u32 key : keys) best = max(best, key);
            best = warp_max(best);
#pragma unroll
            for (u32& key : keys) key = key == best ? 0 : key;
            entry.words[level] |= (~best & 255) << shift;
            left -= best >> 8;
        }
        u32 most = level == 0 ? MOST_ESCAPES : level == 1 ? MOST_SECOND_ESCAPES : MOST_LITERALS;
        fits &= left <= most;
        entry.words[level] |= (level < 2 ? (left + 15) / 16 : (left + 7) / 8) << 24;
    }
    return fits ? entry : Entry::of(STORED, 0, 0);
}

// Both buffers have room for a block's symbols and the slack.
INLINE void encode_floats(Entry entry, u32 type, const u8* raw, u32 bytes, u8* payload,
                          u8* even, u8* odd) {
    FloatLayout layout(entry, type, bytes);
    Reducer reducer = {entry.words[0], even, 0};
    FOR_FLOAT_TYPE(type, encode(reducer, layout, raw, payload));
#pragma unroll
    for (u32 level = 1; level < 3; ++level) {
        reducer.pad(entry.words[level]);
        const uint2* symbols = (const uint2*)reducer.escapes;
        reducer = {entry.words[level], level == 1 ? odd : even, 0};
        u32 octets = entry.escapes(level - 1) / 8;
#pragma unroll 1
        for (u32 octet = lane(); octet < round_up(octets, WARP); octet += WARP) {
            u32 codes = reducer.octet(symbols[min(octet, octets - 1)], octet < octets);
            if (octet < octets) ((u16*)(payload + layout.codes[level]))[octet] = codes;
        }
    }
    reducer.pad(0);
    if (layout.padding + lane() < layout.literals) payload[layout.padding + lane()] = 0;
    warp_copy(even, payload + layout.literals, entry.escapes(2));
}

// Ends the `count` escapes that the warp has put in `buffer`, and starts on the level above them.
INLINE Expander expander_of(u32 common, u8* buffer, u32 count) {
    if (lane() < SLACK / 8) ((uint2*)(buffer + count))[lane()] = {};
    __syncwarp();
    return {common, buffer, count, 0};
}

// `even` has room for the first level's escapes and the slack, and `odd` for the second's.
INLINE void decode_floats(Entry entry, u32 type, const u8* payload, u8* raw, u32 bytes,
                          u8* even, u8* odd) {
    FloatLayout layout(entry, type, bytes);
#pragma unroll 1
    for (u32 at = lane() * 8; at < entry.escapes(2); at += WARP * 8)
        *(uint2*)(even + at) = *(const uint2*)(payload + layout.literals + at);
    Expander expander = expander_of(entry.words[2], even, entry.escapes(2));
#pragma unroll
    for (u32 level = 2; level > 0; --level) {
        u8* symbols = level == 2 ? odd : even;
        u32 octets = entry.escapes(level - 1) / 8;
#pragma unroll 1
        for (u32 octet = lane(); octet < round_up(octets, WARP); octet += WARP) {
            u32 codes = ((const u16*)(payload + layout.codes[level]))[min(octet, octets - 1)];
            uint2 expanded = expander.octet(codes);
            if (octet < octets) ((uint2*)symbols)[octet] = expanded;
        }
        expander = expander_of(entry.words[level - 1], symbols, octets * 8);
    }
    FOR_FLOAT_TYPE(type, decode(expander, layout, payload, raw));
}
