// Reads what pursuit.py sends.
#include <string>
#include <vector>

#include "pairwise_call.h"
#include "program_reader.h"

namespace arrayattn {

void call_pursuit(Arguments& in) {
    PursuitCall call{};
    call.threads = in.threads(), call.shape = in.shape("k", "k", "k");
    const Index B = call.shape.batch, H = call.shape.heads, N = call.shape.keys;
    const Arguments::Sizes like_k{B, H, N, call.shape.width};
    call.k = in.input("k", like_k);
    call.low = in.optional("low", like_k), call.pending = in.optional("pending", like_k);
    call.threshold = in.input("threshold", {B, H, N, 1});
    call.d_cleaned = in.optional("d_cleaned", like_k);
    if (call.d_cleaned.data) {
        call.d_next = in.optional("d_next", like_k);
        call.d_k = in.result("d_k", like_k);
        call.d_low = in.result("d_low", like_k, call.low.data);
        call.d_pending = in.result("d_pending", like_k, call.low.data);
        const bool shared = in.size("threshold", 2) == 1;  // by all the rows of a head
        call.d_threshold = in.result("d_threshold", {B, H, shared ? 1 : N, 1});
        if (shared) call.d_threshold.stride[2] = 0;
    } else {
        call.cleaned = in.result("cleaned", like_k), call.next = in.result("next", like_k);
    }
    in.run(call);
}

void call_rpc(Arguments& in) {
    RpcCall call{};
    PairwiseCall& attention = call.attention;
    attention.threads = in.threads(), attention.shape = in.shape("k", "k", "k");
    const auto [B, H, Hk, Hv, Nq, N, D, Dv] = attention.shape;
    attention.k = {in.input("k", {B, H, N, D}), Format::kWorking};
    attention.v = {in.input("v", {B, H, N, D}), Format::kWorking};
    const bool backward = in.has("cotangent");
    const ProgramReader reader(in, "program", backward);
    attention.program = &reader.program;
    in.require(reader.program.operand_count == 0, "program", "has operands");
    in.require(reader.program.gradient_count == 0, "program", "has gradients of its own");
    attention.key_mask = in.optional("key_mask", {B, N}, Dtype::kBool);
    attention.left = N, attention.right = in.flag("causal") ? 0 : N;
    attention.scale = in.real("scale");
    call.iterations = in.integer("iterations", 1);
    call.weight = in.real("weight"), call.inverse = in.flag("inverse");
    const Arguments::Sizes like_k{B, H, N, D}, rows{B, H, N};
    if (backward) {
        attention.cotangent = {in.input("cotangent", like_k), Format::kWorking};
        attention.d_k = in.result("d_k", like_k), attention.d_v = in.result("d_v", like_k);
    }
    std::vector<Iteration> kept;
    if (backward || !in.has("out")) {
        int count = 0;
        const auto next = [&](Arguments::Sizes sizes) {
            const std::string name = "kept" + std::to_string(count++);
            return backward ? in.input(name, sizes) : in.result(name, sizes);
        };
        while (Index(kept.size()) < call.iterations) {
            kept.push_back({next(like_k), next(like_k), next(rows), next(rows), next(like_k)});
        }
        call.kept = kept.data();
    } else {
        attention.out = in.result("out", like_k);
    }
    in.run(call);
}

}  // namespace arrayattn
