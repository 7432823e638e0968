// The factorised kernels' arguments, under the rules of arguments.cuh.

// Summaries of runs of tokens. Run r of batch item b is at batch index b * runs + r.
struct Summaries {
    View peak, total, values;
};

struct Merge {
    Summaries parts;
    Summaries seen;  // in a packed row: for each part, the parts of its document
    Summaries whole;
    View first, stop;  // for a packed row: the positions that each key's document covers
    int batch, heads, keys, run, runs, width;
};

struct Factorised {
    View q, s, k, v, key_mask, theta;
    View out;  // in the backward pass, its cotangent
    View d_q, d_s, d_k, d_v;
    View first, stop;    // for a packed row: the positions that each key's document covers
    Summaries parts;     // written: the sums over each run
    Summaries incoming;  // read: the sums over the run's document
    float* d_theta;  // (B, runs, H, order + 1)
    int heads, queries, keys;
    int run, runs;  // a block takes `run` tokens, or in a packed row some of them
    int order;
    float recurrence[96];
};
