// One head of one batch item: where it stands, and where its rule's hoisted terms lie.
//
// A head's terms are its own, then a row of `queries + keys` places for each term of a query, of a
// key and of a lag. Floats and integers each have such a block.

enum {
    kKeyFloatRow = Rule::kQueryFloats,
    kLagFloatRow = kKeyFloatRow + Rule::kKeyFloats,
    kFloatRows = kLagFloatRow + Rule::kLagFloats,
    kKeyIntRow = Rule::kQueryInts,
    kLagIntRow = kKeyIntRow + Rule::kKeyInts,
    kIntRows = kLagIntRow + Rule::kLagInts,
};

struct Head {
    int index, batch, head;
    int places;
    long start;  // the first query's position
    long float_block, int_block;
    float floats[Rule::kHeadFloats + 1];
    long ints[Rule::kHeadInts + 1];

    INLINE long float_at(int row, int place) const thread {
        return float_block + (Rule::kHeadFloats + row * places + place);
    }
    INLINE long int_at(int row, int place) const thread {
        return int_block + (Rule::kHeadInts + row * places + place);
    }
};

INLINE Head head_at(const thread Call& call, int index) {
    Head head = {};
    head.index = index, head.batch = index / call.heads, head.head = index % call.heads;
    head.places = call.queries + call.keys;
    head.start = call.has_starts ? call.starts[head.batch] : call.start;
    head.float_block = long(index) * (Rule::kHeadFloats + kFloatRows * head.places);
    head.int_block = long(index) * (Rule::kHeadInts + kIntRows * head.places);
    return head;
}

// An operand has four numbers in `layout`: its start, two strides, and a lag table's reach.
INLINE long operand_row(const thread Call& call, const thread Head& head, int operand) {
    return call.layout[4 * operand] + head.batch * call.layout[4 * operand + 1] +
           head.head * call.layout[4 * operand + 2];
}

INLINE long lag_entry(const thread Call& call, int operand, long offset) {
    const long reach = call.layout[4 * operand + 3];
    return reach + op::minimum(op::maximum(offset, -reach), reach);
}

INLINE bool is_real_key(const thread Call& call, const thread Head& head, int j) {
    return !call.has_key_mask || call.key_mask[head.batch * call.keys + j];
}

INLINE const device Data* queries_of(const thread Call& call, const thread Head& head) {
    return call.q_rows + head_offset(call.q_rows_strides, head.batch, head.head);
}

INLINE const device Data* keys_of(const thread Call& call, const thread Head& head) {
    return call.k_rows + head_offset(call.k_rows_strides, head.batch, head.head / call.key_sharing);
}
