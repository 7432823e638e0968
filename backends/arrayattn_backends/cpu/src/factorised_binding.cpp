// Reads what factorised.py sends.
#include "arguments.h"
#include "factorised_call.h"

namespace arrayattn {

void call_factorised(Arguments& in) {
    FactorisedCall call{};
    call.threads = in.threads(), call.shape = in.shape();
    const auto [B, H, Hk, Hv, Nq, Nk, D, Dv] = call.shape;
    call.q = in.input("q", {B, H, Nq, D});
    call.k = in.input("k", {B, Hk, Nk, D});
    call.v = in.input("v", {B, Hk, Nk, Dv});
    call.key_mask = in.optional("key_mask", {B, Nk}, Dtype::kBool);
    call.stops = in.optional("stops", {B, Nk}, Dtype::kInt32);
    in.require(!call.stops.data || Nq == Nk, "stops", "needs as many queries as keys");
    call.most_runs = in.integer("most_runs", call.stops.data ? 2 : 1);
    call.s = in.optional("s", {B, H, Nq, D});
    if (call.s.data) {
        call.order = in.size("recurrence", 0);
        call.theta = in.input("theta", {H, call.order + 1});
        call.recurrence = in.input("recurrence", {call.order, 3}, Dtype::kFloat64);
    }
    call.cotangent = in.optional("cotangent", {B, H, Nq, Dv});
    if (call.cotangent.data) {
        call.summary = {in.input("peak", {B, Hk, D}), in.input("total", {B, Hk, D}),
                        in.input("values", {B, Hk, D, Dv})};
        call.d_q = in.result("d_q", {B, H, Nq, D});
        call.d_k = in.result("d_k", {B, H, Nk, D});
        call.d_v = in.result("d_v", {B, H, Nk, Dv});
        call.d_s = in.result("d_s", {B, H, Nq, D}, call.s.data);
        call.d_theta = in.result("d_theta", {call.most_runs, B, H, call.order + 1}, call.s.data);
        return in.run(call);
    }
    call.out = in.result("out", {B, H, Nq, Dv});
    call.summary = {in.result("peak", {B, Hk, D}), in.result("total", {B, Hk, D}),
                    in.result("values", {B, Hk, D, Dv})};
    in.run(call);
}

}  // namespace arrayattn
