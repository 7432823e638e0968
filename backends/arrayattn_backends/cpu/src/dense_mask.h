// A dense mask over one block of queries, as a bit for each query of a strip and each position.
#pragma once

#include "pairwise_head.h"

namespace arrayattn {
namespace {

// Tiles follow the edge of a window in steps of this many queries.
template <class T>
constexpr Index kStrip = 64 / sizeof(T);
template <class T>
constexpr Index kStrips = kBlock<T> / kStrip<T>;

template <class T>
class DenseMask {
public:
    DenseMask(const Head<T>& head, Scratch& scratch)
        : head_(head),
          stride_(head.call.mask.data ? head.call.shape.keys : 0),
          bits_(take<std::uint16_t>(scratch, kStrips<T> * stride_)) {}

    // For `count` queries from `first` on.
    ARRAYATTN_LOOP void read(Index first, Index count, Span positions) {
        typedef std::uint8_t Bytes __attribute__((vector_size(kVectorBytes)));
        typedef std::uint16_t Bits __attribute__((vector_size(2 * kVectorBytes)));
        const Array& mask = head_.call.mask;
        const Index stride = mask.stride[2], step = mask.stride[3];
        for (Index lane = 0; lane < count; lane += kStrip<T>) {
            const Index queries = smaller(count - lane, kStrip<T>);
            const auto* const rows =
                &element<std::uint8_t>(mask, head_.item, head_.head, first + lane);
            std::uint16_t* const to = of_strip(lane);
            Index p = positions.begin;
            for (; step == 1 && p + kVectorBytes <= positions.end; p += kVectorBytes) {
                const auto eight_from = [&](Index low) {
                    Bytes found{}, row;
                    for (Index i = smaller(low + 8, queries) - 1; i >= low; --i) {
                        std::memcpy(&row, rows + i * stride + p, sizeof row);
                        found = found + found - (Bytes)(row != 0);
                    }
                    return found;
                };
                const Bits bits = __builtin_convertvector(eight_from(0), Bits) |
                                  __builtin_convertvector(eight_from(8), Bits) << 8;
                std::memcpy(to + p, &bits, sizeof bits);
            }
            for (; p < positions.end; ++p) {
                unsigned bits = 0;
                for (Index i = 0; i < queries; ++i)
                    bits |= unsigned(rows[i * stride + p * step] != 0) << i;
                to[p] = bits;
            }
        }
    }

    // Drops the strips at either end that see nothing of the tile, and marks those that miss a
    // part.
    void narrow(Tile& tile) const {
        const Index from = head_.position[tile.begin], to = head_.position[tile.end - 1] + 1;
        const bool has_gaps = head_.has_gaps(tile);
        Span lanes{tile.end_lane, 0};
        for (Index lane = tile.first_lane; lane < tile.end_lane; lane += kStrip<T>) {
            const std::uint16_t* const bits = of_strip(lane);
            std::uint64_t any = 0, all = ~any, four;
            const Index together = has_gaps ? 0 : (to - from) / 4 * 4;
            for (Index p = from; p < from + together; p += 4) {
                std::memcpy(&four, bits + p, sizeof four);
                any |= four, all &= four;
            }
            all &= all >> 32, all &= all >> 16;
            for (Index j = tile.begin + together; j < tile.end; ++j) {
                any |= bits[head_.position[j]], all &= bits[head_.position[j]];
            }
            if (all != (1u << kStrip<T>)-1) tile.masked_strips |= 1u << lane / kStrip<T>;
            if (any) lanes = {smaller(lanes.begin, lane), smaller(lane + kStrip<T>, tile.end_lane)};
        }
        tile.first_lane = lanes.begin, tile.end_lane = lanes.end;
    }

    ARRAYATTN_LOOP void hide(const Tile& tile, Index lane, Matrix<T> logits) const {
        typename Vec<T>::Words of_lane;
        for (int l = 0; l < kLanes<T>; ++l) of_lane[l] = Word<T>(1) << l;
        of_lane <<= lane % kStrip<T>;
        const std::uint16_t* const bits = of_strip(lane);
        const Index* const position = head_.position + tile.begin;
        for (Index i = 0; i < tile.keys(); ++i) {
            const auto is_seen = (of_lane & Word<T>(bits[position[i]])) != 0;
            store<T>(logits[i], is_seen ? load(logits[i]).raw : Vec<T>(-kInfinity).raw);
        }
    }

private:
    std::uint16_t* of_strip(Index lane) const { return bits_ + lane / kStrip<T> * stride_; }

    const Head<T>& head_;
    const Index stride_;
    std::uint16_t* const bits_;
};

}  // namespace
}  // namespace arrayattn
