// Reads what recurrent.py sends, and refuses a program that could reach outside its memory.
#include <string>
#include <vector>

#include "program_reader.h"
#include "recurrent_call.h"

namespace arrayattn {
namespace {

class StepReader : InstructionReader {
public:
    StepProgram program{};

    StepReader(Arguments& in, Arguments::Name name, const RecurrentCall& call, bool backward)
        : InstructionReader(in, name), call_(call), backward_(backward) {
        StepProgram& p = program;
        for (int& slots : p.slots) slots = next(0, kMostSlots);
        p.kept = next(0, 2 * kMostTaps);
        read_head_values();
        read_sizes(p.sizes);
        p.constants = floats_.data();
        read_basis();
        read_step();
        for (int side = 0; side < 2; ++side) {
            for (int left = next(0, kMostSlots); left > 0; --left) {
                actions_[side].push_back(read_action());
            }
            p.actions[side] = actions_[side].data(), p.action_count[side] = actions_[side].size();
        }
        p.instructions = instructions_.data(), p.places = places_.data();
        require_end();
    }

private:
    int slot(Axis axis) { return next(0, program.slots[axis] - 1); }
    int optional_slot(Axis axis) { return next(kNone, program.slots[axis] - 1); }

    int input(Axis kind) {
        const int place = next(0, call_.input_count - 1);
        require(call_.inputs[place].kind == kind, "takes an operand for another kind");
        return place;
    }

    void read_head_values() {
        for (int left = next(0, kMostSlots); left > 0; --left) {
            const int place = input(kPerHead);
            head_values_.push_back({place, next(0, call_.inputs[place].entries - 1)});
        }
        program.head_values = head_values_.data(), program.head_value_count = head_values_.size();
    }

    void read_basis() {
        basis_.resize(3 * (program.order = next(0, kMostSlots)));
        for (double& x : basis_) x = next_float();
        program.basis = basis_.data();
    }

    void read_compiled(Action& x) {
        const CompiledRun<float>* const runs = compiled_runs<kBaseline, float>();
        const Index fingerprint = next();
        while (runs[x.from].run && runs[x.from].fingerprint != fingerprint) ++x.from;
        x.to = places_.size(), x.with = next(1, kMostPlaces);
        require(runs[x.from].places == x.with,
                "is not one that this extension was built with: reinstall arrayattn");
        for (int n = 0; n < x.with; ++n) {
            const Axis axis = next(0, 1) ? x.axis : kToken;
            places_.push_back({axis, slot(axis)});
        }
    }

    void read_step() {
        StepProgram& p = program;
        p.decay_axis = Axis(next(kToken, kLikeK)), p.decay = optional_slot(p.decay_axis);
        if (p.decay != kNone) {
            for (int* x : {&p.growth, &p.shrinkage, &p.factor}) *x = slot(p.decay_axis);
        }
        p.d_decay = optional_slot(kLikeK);
        for (int moment = 0; moment < kMoments; ++moment) {
            p.tap_count[moment] = next(0, kMostTaps);
            for (int n = 0; n < p.tap_count[moment]; ++n) {
                const Tap tap = p.taps[moment][n] = {slot(kLikeK),          slot(kLikeK),
                                                     optional_slot(kLikeK), optional_slot(kLikeV),
                                                     optional_slot(kLikeV), optional_slot(kLikeV)};
                const bool needs_y = !backward_ || moment == kWrite;
                require((tap.y != kNone || !needs_y) && (tap.d_y != kNone || !backward_),
                        "has a tap that leads nowhere");
                p.has_feedback |= tap.addend != kNone;
            }
        }
        require(!p.has_feedback || p.tap_count[kWrite], "has feedback for no write");
    }

    Action read_action() {
        Action x{ActionKind(next(0, kActionKinds - 1)), Axis(next(0, kAxes - 1)), 0, 0, 0};
        const bool is_last_pass = backward_ || !call_.cotangent.data;
        if (x.kind == kCompute) return x.from = read_instructions(x.axis), x;
        if (x.kind == kCompiled) return read_compiled(x), x;
        if (x.kind == kLoadOperand) return x.from = input(x.axis), x.to = slot(x.axis), x;
        if (x.kind == kLoadCotangent || x.kind == kRestore) {
            require(x.axis == kLikeV && backward_, "loads what this pass lacks");
            x.from = next(0, x.kind == kRestore ? program.kept - 1 : 0);
            return x.to = slot(kLikeV), x;
        }
        x.from = slot(x.axis);
        if (x.kind == kKeep || x.kind == kStoreOutput) {
            require(x.axis == kLikeV && !backward_ && is_last_pass == (x.kind == kStoreOutput),
                    "stores what this pass lacks");
            x.to = next(0, x.kind == kKeep ? program.kept - 1 : 0);
        } else if (x.kind == kStoreGradient) {
            x.to = input(x.axis);
            require(call_.inputs[x.to].gradient.data, "has a gradient of nothing");
        } else if (x.kind == kAddToHead) {
            x.to = next(0, program.head_value_count - 1);
            require(call_.inputs[head_values_[x.to].place].gradient.data,
                    "has a gradient of nothing");
        } else if (x.kind <= kLargest) {
            x.to = slot(kToken);
        } else if (x.kind <= kSeriesMoments) {
            x.to = slot(x.axis), x.with = next(0, program.head_value_count - 1 - program.order);
        } else {
            require(
                x.axis == kLikeK && (x.kind != kLaterTotal || backward_) && !(scans_ >> x.kind & 1),
                "has a scan too many");
            scans_ |= 1 << x.kind;
            x.to = slot(kLikeK);
            if (x.kind != kEarlierPeak) x.with = slot(kLikeK);
        }
        return x;
    }

    // A run of them works on one vector of features. kKey holds those, and kGiven the numbers.
    int read_instructions(Axis axis) {
        Banks banks{};
        const Sizes& sizes = program.sizes;
        for (int bank : {kConstants, kPassing, kTemporaries})
            banks.floats[bank] = sizes.floats[bank];
        banks.floats[kHead] = 2 + program.head_value_count;
        banks.floats[kGiven] = program.slots[kToken], banks.floats[kKey] = program.slots[axis];
        banks.readable = ~0u ^ 1u << kPassing, banks.writable = 1u << kTemporaries | 1u << kKey;
        return read_run(kPull, banks);
    }

    const RecurrentCall& call_;
    const bool backward_;
    unsigned scans_ = 0;
    std::vector<HeadValue> head_values_;
    std::vector<Action> actions_[2];
    std::vector<Place> places_;
    std::vector<double> basis_;
};

void read_input(Arguments& in, RecurrentCall& call, int place, Axis kind, bool is_bool) {
    const std::string name = place < 3 ? std::string(1, "qkv"[place]) : std::to_string(place);
    const std::string gradient = "d_" + name;
    const Index B = call.batch, H = call.heads, N = call.tokens;
    const Index heads = in.size(name, kind != kPerHead);
    in.require(heads > 0 && H % heads == 0, name, "has heads that do not divide the call's");
    RecurrentInput& x = call.inputs[place] = {kind, is_bool, {}, H / heads, 0, {}};
    const auto read = [&](Arguments::Sizes own, Arguments::Sizes of_gradient) {
        x.values = is_bool                            ? Data{in.input(name, own, Dtype::kBool)}
                   : kind == kLikeK || kind == kLikeV ? in.data(name, own)
                                                      : Data{in.input(name, own)};
        x.gradient = in.result(gradient, of_gradient, call.cotangent.data && in.has(gradient));
    };
    if (kind == kPerHead)
        return x.entries = in.size(name, 1), read({heads, x.entries}, {B, H, x.entries});
    if (kind == kToken) return read({B, heads, N}, {B, H, N});
    const Index width = kind == kLikeK ? call.width : call.value_width;
    read({B, heads, N, width}, {B, H, N, width});
}

}  // namespace

void call_recurrent(Arguments& in) {
    RecurrentCall call{};
    call.threads = in.threads();
    const Shape shape = in.shape("k", "k", "k");
    const Index B = call.batch = shape.batch, N = call.tokens = shape.keys;
    const Index D = call.width = shape.width, Dv = call.value_width = in.size("v", 3);
    const Index H = call.heads = in.integer("heads", 1);
    const Index Hs = call.state_heads = in.integer("state_heads", 1);
    in.require(Dv > 0, "v", "is empty");
    in.require(H % Hs == 0, "state_heads", "does not divide the heads");
    call.key_mask = in.optional("key_mask", {B, N}, Dtype::kBool);
    call.stops = in.optional("stops", {B, N}, Dtype::kInt32);
    const bool backward = in.has("cotangent");
    if (backward) call.cotangent = in.data("cotangent", {B, H, N, Dv});

    // For each input, twice its kind, plus one if it is boolean.
    const Index count = in.size("kinds", 0);
    const Array kinds = in.input("kinds", {count}, Dtype::kInt64);
    in.require(3 <= count && count <= kMostInputs, "kinds", "has the wrong length");
    for (int place = 0; place < count; ++place) {
        const Index word = static_cast<const Index*>(kinds.data)[place * kinds.stride[0]];
        in.require(0 <= word && word / 2 <= kPerHead, "kinds", "has a number out of range");
        read_input(in, call, call.input_count++, Axis(word / 2), word % 2);
    }

    if (in.has("initial")) {
        const Index heads = in.size("initial", 1);
        in.require(heads > 0 && H % heads == 0, "initial", "has the wrong heads");
        call.initial_group = H / heads;
        call.initial = {in.input("initial", {B, heads, D, Dv}),
                        in.optional("initial_peak", {B, heads, D}),
                        in.optional("initial_total", {B, heads, D})};
    }
    StepReader reader(in, "program", call, backward);
    call.program = &reader.program;
    if (!backward) {
        call.out = in.result("out", {B, H, N, Dv});
        call.last = {in.result("last", {B, Hs, D, Dv}, in.has("last")),
                     in.result("last_peak", {B, Hs, D}, in.has("last_peak")),
                     in.result("last_total", {B, Hs, D}, in.has("last_total"))};
        return in.run(call);
    }
    StepReader recording(in, "recording", call, false);
    in.require(recording.program.kept == reader.program.kept, "recording", "keeps other values");
    call.recording = &recording.program;
    call.d_last = in.optional("d_last", {B, Hs, D, Dv});
    call.d_initial = in.result("d_initial", {B, H, D, Dv}, in.has("d_initial"));
    in.run(call);
}

}  // namespace arrayattn
