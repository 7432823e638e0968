// The linear-time work around a pairwise sweep that is the same for every rule.
#include "tokens.cuh"

// A head that is shared and not rotated is copied once, by the first query head of its group.
DEVICE void keep(const View& ready, int batch, int head, int row, const Stored& stored) {
    if (head % ready.group == 0) store(shared_rows(ready, batch, head), row, stored);
}

template <bool Keys>
DEVICE void prepare_tile(const Pairwise& a, unsigned block) {
    const Side& side = side_of<Keys>(a);
    const int tile = block % side.tiles, pair = block / side.tiles;
    const int batch = pair / a.heads, head = pair % a.heads;
    const int row = tile * TILE + own_row();
    const bool inside = row < side.length, live = is_live<Keys>(a, batch, row);
    const bool backward = !Keys && side.values.data;

    const bool screened = Keys ? a.hides_pairs != 0 : backward;
    const bool read_features = screened || a.reads_norms || side.copy_features;
    const bool read_values = screened || (Keys && (side.spans || side.copy_values));
    Stored features = fetch(shared_rows(side.features, batch, head), row, live && read_features);
    Stored values = fetch(shared_rows(side.values, batch, head), row, live && read_values);

    Eight out = load_output(a, batch, head, row, live && backward);
    if (a.omega.data) {
        const Rotation rotate(Frequencies(a, head), live ? -time_of<Keys>(a, batch, row) : 0.0);
        features = narrowed(rotate(widened(features)));
        if (a.rotate_values) values = narrowed(rotate(widened(values))), out = rotate(out);
    }

    // Norms of the rounded rows make a residual a true squared distance, as the sweep sees it.
    const Eight x = widened(features), y = widened(values);
    float norm2 = row_product(x, x), product = row_product(y, Keys ? y : out);
    if (screened && __any_sync(WHOLE_WARP, !is_finite(norm2 + product))) {
        const bool spoiled = row_product(x, Eight{}) + row_product(y, Eight{}) != 0.0f;
        float used = 0.0f;
        UNROLLED for (int i = 0; i < 8; ++i) used += y[i] != 0.0f;
        used = sum_across<ROW_LANES>(used);
        if (Keys && spoiled) norm2 = not_a_number();
        if (!Keys && (spoiled || !is_finite(product))) {
            product = used != 0.0f ? not_a_number() : infinity();
        }
        features = narrowed(finite_part(x)), values = narrowed(finite_part(y));
    }
    if (inside && side.copy_features) keep(side.ready_features, batch, head, row, features);
    if (inside && side.copy_values) keep(side.ready_values, batch, head, row, values);
    if (own_column() == 0) {
        measures_of(a, side, batch, head, row) = {Keys ? norm2 : norm2 * a.scale * a.scale,
                                                  product};
    }
}

// Rotates and copies rows, and measures them: a block for each tile of queries, then of keys.
KERNEL(TILE * ROW_LANES, 1) prepare_tokens(ARGUMENT Pairwise a) {
    const unsigned query_blocks = a.batch * a.heads * a.queries.tiles;
    if (blockIdx.x < query_blocks) {
        prepare_tile<false>(a, blockIdx.x);
    } else {
        prepare_tile<true>(a, blockIdx.x - query_blocks);
    }
}

// Where the mask repeats along an axis, its stride is zero and so is that of its words.
template <bool Keys>
DEVICE void pack_words(const Pairwise& a) {
    const View& words = side_of<Keys>(a).mask_words;
    const Side &own = side_of<Keys>(a), &other = side_of<!Keys>(a);
    long long index = static_cast<long long>(blockIdx.x) * blockDim.x + thread();
    const auto take = [&](long long stride, int size) {
        const int found = stride ? index % size : 0;
        index /= stride ? size : 1;
        return found;
    };
    const int row = take(words.row, own.length), tile = take(words.column, other.tiles);
    const int head = take(words.head, a.heads), batch = take(words.batch, a.batch);
    if (!words.data || index) return;

    const Rows mask(a.mask, batch, head);
    unsigned bits = 0;
    _Pragma("unroll 8") for (int i = 0; i < TILE; ++i) {
        const int column = min(tile * TILE + i, other.length - 1);
        bits |= unsigned{mask.at<char>(Keys ? column : row, Keys ? row : column) != 0} << i;
    }
    Rows(words, batch, head).at<unsigned>(row, tile) = bits;
}

// A dense mask as bits: a thread for each word of the side that has more.
KERNEL(256, 1) pack_mask(ARGUMENT Pairwise a) {
    pack_words<false>(a);
    pack_words<true>(a);
}

// Joins what the splits of the keys found, in their order. ROW_LANES threads take a query.
KERNEL(128, 1) merge_splits(ARGUMENT Pairwise a) {
    const int index = blockIdx.x * (blockDim.x / ROW_LANES) + own_row();
    const int row = index % a.queries.length, pair = index / a.queries.length;
    const int batch = pair / a.heads, head = pair % a.heads;
    if (batch >= a.batch) return;

    const float* first = a.partial + static_cast<long long>(index) * a.splits * (WIDTH + 4);
    float peak = LOWEST, total = 0.0f;
    for (int i = 0; i < a.splits; ++i) peak = fmaxf(peak, first[i * (WIDTH + 4) + WIDTH]);
    Eight out = {};
    for (int i = 0; i < a.splits; ++i) {
        const float* part = first + i * (WIDTH + 4);
        const float shrink = exp_of(part[WIDTH] - peak);
        const Eight x = read(part);
        total += shrink * part[WIDTH + 1];
        UNROLLED for (int j = 0; j < 8; ++j) out[j] += shrink * x[j];
    }
    UNROLLED for (int j = 0; j < 8; ++j) out[j] *= a.softmax ? inverse_of(total) : 1.0f;
    store_output(a, batch, head, row, out, Frequencies(a, head));
    if (own_column() == 0) {
        Rows(a.peak, batch, head).at<float>(row) = peak;
        Rows(a.total, batch, head).at<float>(row) = total;
    }
}
