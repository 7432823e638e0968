// Reads what pairwise.py sends.
#include <algorithm>
#include <optional>
#include <string>

#include "pairwise_call.h"
#include "program_reader.h"

namespace arrayattn {
namespace {

constexpr Index kFarthest = Index(1) << 42;
constexpr int kFarOperands = 6;

bool wants(const Program& program, int of) {
    return std::any_of(program.gradients, program.gradients + program.gradient_count,
                       [=](Gradient x) { return x.of == of; });
}

void read_operand(Arguments& in, PairwiseCall& call, int place, OperandArrays& x) {
    const auto [B, H, Hk, Hv, Nq, Nk, D, Dv] = call.shape;
    const auto [kind, type] = call.program->operands[place];
    const Dtype dtype = type == kFloat ? Dtype::kWorking
                        : type == kInt ? Dtype::kInt64
                                       : Dtype::kBool;
    const std::string gradient = "d_operand" + std::to_string(place);
    const Arguments::Name name = Arguments::Name(gradient).substr(2);
    const bool wanted = wants(*call.program, place);
    x = {};
    if (kind == kHead) {
        const Array values = in.input(name, {H}, dtype);
        x.values = {values.data, {0, values.stride[0]}};
        x.gradient = in.result(gradient, {B, H}, wanted);
    } else if (kind == kLag) {
        const Index lags = in.size(name, 1);
        in.require(lags % 2 == 1, name, "has an even number of lags");
        const Array values = in.input(name, {H, lags}, dtype);
        x = {{values.data, {0, values.stride[0], values.stride[1]}},
             in.result(gradient, {B, H, lags}, wanted),
             lags / 2};
    } else if (kind == kPair) {
        x.values = in.input(name, {B, H, Nq, Nk}, dtype);
        if (!wanted) return;
        const Index items = in.size(name, 0), heads = in.size(name, 1);
        x.gradient = in.result(gradient, {items, heads, Nq, Nk});
        if (items < B) x.gradient.stride[0] = 0;
        if (heads < H) x.gradient.stride[1] = 0;
        call.shares_pair_gradient |= items < B || heads < H;
    } else {
        const Index tokens = kind == kQuery ? Nq : Nk;
        x.values = in.input(name, {B, H, tokens}, dtype);
        x.gradient = in.result(gradient, {B, H, tokens}, wanted);
    }
}

// The far logit depends on no key, and its gradients join those of the formula.
bool suits_far_field(const Program& far, const Program& near) {
    bool suits = far.operand_count == near.operand_count && far.operand_count >= kFarOperands;
    for (int i = 0; suits && i < far.operand_count; ++i) {
        suits = far.operands[i].kind == kHead && far.operands[i].type == kFloat &&
                near.operands[i].kind == kHead && near.operands[i].type == kFloat;
    }
    for (int n = 0; suits && n < far.gradient_count; ++n) {
        const Gradient x = far.gradients[n];
        suits = x.of == kUnwanted ||
                std::any_of(near.gradients, near.gradients + near.gradient_count,
                            [=](Gradient y) { return x.of == y.of && x.scope == y.scope; });
    }
    return suits && near.softmax && near.reads_query_norm2 && !far.reads_key_norm2 &&
           !far.reads_time_lag && far.sizes.floats[kKey] + far.sizes.floats[kLag] == 0;
}

void read_visibility(Arguments& in, PairwiseCall& call) {
    const auto [B, H, Hk, Hv, Nq, Nk, D, Dv] = call.shape;
    in.require(Nk <= INT32_MAX, "k", "has too many keys");
    call.key_mask = in.optional("key_mask", {B, Nk}, Dtype::kBool);
    call.left = in.has("left") ? std::min(in.integer("left"), kFarthest) : kFarthest;
    call.right = in.has("right") ? std::min(in.integer("right"), kFarthest) : kFarthest;
    call.query_starts = in.optional("query_starts", {B}, Dtype::kInt64);
    if (!call.query_starts.data) call.query_start = in.integer("query_start", INT64_MIN);
    call.mask = in.optional("mask", {B, H, Nq, Nk}, Dtype::kBool);
    call.first = in.optional("first", {B, Nk}, Dtype::kInt32);
    if (call.first.data) call.stop = in.input("stop", {B, Nk}, Dtype::kInt32);
}

void read_live_tiles(Arguments& in, PairwiseCall& call) {
    if (!in.has("live_starts")) return;
    const Index height = in.integer("live_height", 1), rows = (call.shape.queries - 1) / height + 1;
    const Index lists = call.shape.batch * call.shape.heads * rows, count = in.size("live_runs", 0);
    // As results, they are sure to be contiguous.
    const Array starts = in.result("live_starts", {lists + 1}, true, Dtype::kInt64);
    const Array runs = in.result("live_runs", {count, 2}, true, Dtype::kInt64);
    const LiveTiles live = call.live = {static_cast<const Index*>(starts.data),
                                        static_cast<const Span*>(runs.data), height, rows};
    in.require(live.starts[0] == 0 && live.starts[lists] == count &&
                   std::is_sorted(live.starts, live.starts + lists + 1),
               "live_starts", "does not divide the runs");
    for (Index list = 0; list < lists; ++list) {
        for (Index n = live.starts[list], end = 0; n < live.starts[list + 1]; ++n) {
            const Span run = live.runs[n];
            in.require(end <= run.begin && run.begin < run.end && run.end <= kFarthest, "live_runs",
                       "is not in order");
            end = run.end;
        }
    }
}

void read_dropout(Arguments& in, PairwiseCall& call) {
    if (!in.has("dropout_rate")) return;
    call.dropout_rate = in.real("dropout_rate");
    call.dropout_threshold = in.integer("dropout_threshold");
    const Array seed = in.input("seed", {2}, Dtype::kInt32);
    for (int i : {0, 1}) call.seed[i] = static_cast<std::uint32_t*>(seed.data)[i * seed.stride[0]];
}

void read_times(Arguments& in, PairwiseCall& call) {
    const auto [B, H, Hk, Hv, Nq, Nk, D, Dv] = call.shape;
    call.omega = in.optional("omega", {H, D / 2}, Dtype::kFloat64);
    call.key_times = in.optional("key_times", {B, Nk, 1}, Dtype::kFloat64);
    if (call.key_times.data)
        call.query_times = in.input("query_times", {B, Nq, 1}, Dtype::kFloat64);
    call.rotate_values = in.flag("rotate_values");
    in.require(!call.omega.data || D % 2 == 0, "omega", "rotates an odd width");
    in.require(!call.rotate_values || (call.omega.data && D == Dv), "v", "cannot be rotated");
}

void read_gradients(Arguments& in, PairwiseCall& call) {
    const auto [B, H, Hk, Hv, Nq, Nk, D, Dv] = call.shape;
    call.cotangent = in.data("cotangent", {B, H, Nq, Dv});
    call.d_lse = in.optional("d_lse", {B, H, Nq});
    call.out = in.input("out", {B, H, Nq, Dv});
    call.peak = in.input("peak", {B, H, Nq}), call.total = in.input("total", {B, H, Nq});
    call.d_q = in.result("d_q", {B, H, Nq, D}, in.has("d_q"));
    call.d_k = in.result("d_k", {B, H, Nk, D}, in.has("d_k"));
    call.d_v = in.result("d_v", {B, H, Nk, Dv}, in.has("d_v"));
    call.d_omega = in.result("d_omega", {B, H, D / 2}, call.omega.data && in.has("d_omega"));
    const bool timed = wants(*call.program, kOfTimeLag);
    call.d_query_times = in.result("d_query_times", {B, H, Nq}, timed);
    call.d_key_times = in.result("d_key_times", {B, H, Nk}, timed);
}

}  // namespace

void call_pairwise(Arguments& in) {
    PairwiseCall call{};
    call.threads = in.threads(), call.shape = in.shape();
    const auto [B, H, Hk, Hv, Nq, Nk, D, Dv] = call.shape;
    const bool backward = in.has("cotangent");
    call.q = in.data("q", {B, H, Nq, D});
    call.k = in.data("k", {B, Hk, Nk, D});
    call.v = in.data("v", {B, Hv, Nk, Dv});
    call.scale = in.real("scale");
    call.sinks = in.optional("sinks", {H});
    call.bfloat16_products = in.flag("bfloat16_products") && has_bfloat16_products;
    call.wide_out = in.flag("wide_out") || backward;
    read_visibility(in, call);
    read_live_tiles(in, call);
    read_dropout(in, call);
    read_times(in, call);

    const ProgramReader near(in, "program", backward);
    OperandArrays operands[kMostOperands];
    call.program = &near.program, call.operands = operands;
    for (int i = 0; i < near.program.operand_count; ++i) read_operand(in, call, i, operands[i]);
    std::optional<ProgramReader> far;
    if (in.has("far_program")) {
        call.far_program = &far.emplace(in, "far_program", backward).program;
        call.student = in.flag("student");
        in.require(
            suits_far_field(far->program, near.program) && !call.mask.data && !call.sinks.data,
            "far_program", "does not suit the call");
    }

    if (backward) {
        read_gradients(in, call);
    } else {
        call.out = in.result("out", {B, H, Nq, Dv});
        call.peak = in.result("peak", {B, H, Nq}), call.total = in.result("total", {B, H, Nq});
    }
    in.run(call);
}

}  // namespace arrayattn
