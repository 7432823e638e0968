// The linear-time work before a pairwise sweep: rotated rows, token records, lag tables, far field.
#include "tokens.cuh"

// A head that is shared and not rotated is copied once, by the first query head of its group.
DEVICE void keep(const View& ready, int batch, int head, int row, const Stored& stored) {
    if (head % ready.group == 0) store(shared_rows(ready, batch, head), row, stored);
}

template <bool Keys>
DEVICE void prepare_tile(const Pairwise& a, unsigned block) {
    const Side& side = Keys ? a.keys : a.queries;
    const int tile = block % side.tiles, pair = block / side.tiles;
    const int batch = pair / a.heads, head = pair % a.heads;
    const int row = tile * TILE + own_row();
    const bool inside = row < side.length;
    const bool live = Keys ? key_is_live(a.key_mask, batch, row, side.length) : inside;
    const bool backward = !Keys && side.values.data;

    const bool read_features = a.robust || side.copy_features;
    const bool read_values = Keys ? a.robust || side.copy_values : backward;
    Stored features = fetch(shared_rows(side.features, batch, head), row, live && read_features);
    Stored values = fetch(shared_rows(side.values, batch, head), row, live && read_values);
    const double time = live ? time_of(side, batch, row) : 0.0;

    Eight out = load(Rows(a.out, batch, head), row, live && backward);
    if (a.omega.data) {
        const Rotation rotate(Frequencies(a, head), -time);
        features = narrowed(rotate(widened(features)));
        if (a.rotate_values) values = narrowed(rotate(widened(values))), out = rotate(out);
    }
    if (inside && side.copy_features) keep(side.ready_features, batch, head, row, features);
    if (inside && side.copy_values) keep(side.ready_values, batch, head, row, values);

    // Norms of the rounded rows make the residual a true squared distance, as the sweep sees it.
    const float norm2 = row_product(widened(features), widened(features));
    const float product = row_product(widened(values), Keys ? widened(values) : out);
    if (own_column() == 0) {
        Tokens& tokens = static_cast<Tokens*>(side.tokens)[block];
        const int i = own_row();
        const float high = static_cast<float>(time);
        tokens.norm2[i] = norm2;
        tokens.time_high[i] = high;
        tokens.time_low[i] = static_cast<float>(time - high);
        tokens.hidden[i] = live ? 0.0f : 1.0f;
        tokens.value_norm2[i] = Keys ? product : 0.0f;
        if (backward) {
            tokens.peak[i] = live ? Rows(a.peak, batch, head).at<float>(row) : 0.0f;
            tokens.share[i] = live ? share_of(Rows(a.total, batch, head).at<float>(row)) : 0.0f;
            tokens.delta[i] = product;
        }
    }
}

// One block for each tile of queries, then one for each tile of keys.
KERNEL(TILE * ROW_LANES, 1) prepare_tokens(ARGUMENT Pairwise a) {
    const unsigned query_blocks = a.batch * a.heads * a.queries.tiles;
    if (blockIdx.x < query_blocks) {
        prepare_tile<false>(a, blockIdx.x);
    } else {
        prepare_tile<true>(a, blockIdx.x - query_blocks);
    }
}
