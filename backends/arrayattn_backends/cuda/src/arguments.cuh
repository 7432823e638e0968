// Each kernel takes one of these structures by value. arguments.py reads this file to lay them out,
// so keep to plain fields. The shape letters are those of problems.py. Data that is absent is null.

// An array indexed by batch item, head, row and column. Strides count bytes.
struct View {
    char* data;
    long long batch, head, row, column;
    int group;   // how many query heads share one of its heads
    int width;   // columns
    int packed;  // every row is a whole number of aligned, contiguous groups of eight
    int item;    // the bytes of one element
};

// The queries or the keys of a pairwise problem. The queries' values are the cotangent.
struct Side {
    View features, values;
    View ready_features, ready_values;  // packed, rotated, and zero where masked
    View d_features, d_values;
    View times;
    View mask_words;  // the dense mask: for each row and each tile of the other side, 32 bits
    void* measures;   // (B, H, tiles, TILE) Measures
    void* terms;      // (B, H, tiles) Terms
    void* spans;      // (B, H, tiles) Span
    void* near;       // (B, H, tiles) Near
    float* d_times;   // (B, H, length)
    float* maxima;    // (B, H, panels + strips, fields): see skipping/device.py
    unsigned* listed;  // (B, H, panels, the other side's strips): a bit for each live tile
    int copy_features, copy_values;  // whether the ready arrays are scratch, to be filled
    int length, tiles, panels;
};

struct Pairwise {
    Side queries, keys;
    View out, peak, total, d_lse;
    View key_mask, mask;
    View key_counts;  // int64: the running sum of key_mask
    View segment_first, segment_stop;
    View query_starts;  // one for each batch item, in place of query_start
    View sinks, omega, seed;
    View operands[32];
    // (B, query blocks, H) for a "head" operand, (B, H, N) for a token's, (B, H, pair_rows, Nk)
    // for a pair's, and (B, most_blocks, warps, H, 2R + 1) for a lag's. The last two start at 0.
    float* d_operands[32];
    float* d_omega;  // (B, query blocks + key blocks, H, D/2)
    void* lags;      // (tables, H, planes, table_length) float4
    float* partial;  // (B, H, Nq, splits, WIDTH + 4): a split's sums, then its peak and total
    float* floors;   // (B, H, the search's gradients)
    long long query_start, left, right;
    int batch, heads;
    int first_block, blocks;  // the blocks of queries that this launch covers
    int most_blocks;          // that any launch covers
    int pair_rows;            // likewise, the most queries
    int splits;               // how many blocks share the keys of one block of queries
    int tables, table_origin, table_length;  // entry table_origin + i - j serves query i, key j
    int softmax, reads_norms, rotate_values, student;
    int hides_pairs;  // so a key that is not finite needs care
    int drop_threshold;
    int panel_shift, reach;  // these and the next are `numbers` of skipping/device.py
    float allowance;
    float kept_scale;  // 1 / (1 - dropout's rate)
    float scale;
    float rounding;  // what the far field may neglect
};
