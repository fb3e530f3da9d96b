// A batch's lattice: where its rows and nodes are stored, and what its arcs score.
//
// Python defines the topology as constants: ARC_TABLE, ARCS, TERMS (the most emissions in one arc),
// EMISSIONS, TOKEN_EMISSIONS, BIG_BLANKS, DURATIONS, SKEW and CTC. With VITERBI, the first arc is the gap's.

// From (t, u) to (t + dt, u + du), scoring emission[i] of the cell (t, u + ahead[i]) for each i < terms.
struct Arc { int dt, du; bool may_end; int terms, emission[2], ahead[2]; };

// Called only from unrolled loops, where it folds to constants.
DEVICE constexpr Arc arc_at(int k) {
    constexpr Arc table[ARCS] = {ARC_TABLE};
    return table[k];
}

struct alignas(2 * sizeof(real)) Norm { real peak, sum; };
struct alignas(EMISSIONS % 2 ? 8 : 16) Emissions { double of[EMISSIONS]; };

DEVICE long long slot_of(const Batch& batch, int b, int t, int u) {
    return b * batch.slots + (long long)t * batch.t_stride + (long long)u * batch.u_stride;
}
// Whether t, not u, indexes a level.
DEVICE bool by_frame(const Batch& batch) { return SKEW && batch.t_stride > batch.u_stride; }
DEVICE int* labels_of(const Batch& batch, int b) { return batch.labels + (long long)b * (batch.max_labels + 1); }
DEVICE int* next_same_of(const Batch& batch, int b) { return batch.next_same + (long long)b * (batch.max_labels + 1); }

// The u of an utterance's end node.
DEVICE int last_node(const Utterance& utterance) { return CTC ? 2 * utterance.label_count : utterance.label_count; }

// A loss that overflows its type counts as infinite.
DEVICE double log_z(const Batch& batch, int b, const Utterance& utterance) {
    const double total = batch.alpha[slot_of(batch, b, utterance.frame_count, last_node(utterance))];
    return real(total) == -infinity() ? -infinity() : total;
}

// A log Z as the caller gets it: rounding must not lift a probability above 1.
DEVICE double reported(const Utterance& utterance, double log_total) {
    if (utterance.bad) return not_a_number();
    return utterance.is_probability && log_total > 0 ? 0 : log_total;
}

struct Cell {
    int b, t, u;
    Utterance utterance;
    long long row;
    bool live;
};

// Which cell a row of the logits is. This is all that the kernels know of layouts.
// `by_level` takes each utterance's rows in another order, in which neighbours share a level of the lattice.
DEVICE Cell locate(const Batch& batch, long long row, bool by_level = false) {
    Cell cell;
    cell.row = row;
    int span = batch.span;
    if (batch.first_rows) {
        int low = 0, high = batch.batch - 1;  // The last utterance that starts at or before the row.
        while (low < high) {
            const int middle = (low + high + 1) / 2;
            if (batch.first_rows[middle] <= row) low = middle;
            else high = middle - 1;
        }
        cell.b = low;
        row -= batch.first_rows[low];
        span = batch.utterances[low].label_count + 1;
    } else {
        const long long per_utterance = (long long)batch.max_frames * span;
        cell.b = int(row / per_utterance);
        row -= cell.b * per_utterance;
    }
    cell.utterance = batch.utterances[cell.b];
    cell.t = int(row / span);
    cell.u = int(row - (long long)cell.t * span);
    if (SKEW && by_level) {
        const int frames = batch.first_rows ? cell.utterance.frame_count : batch.max_frames, back = cell.u % frames;
        const int moved = (cell.t < back ? frames : 0) - back;
        cell.t += moved, cell.row += (long long)moved * span;
    }
    if (batch.band_starts) cell.u += batch.band_starts[(long long)cell.b * batch.max_frames + cell.t];
    cell.live = cell.t < cell.utterance.frame_count && cell.u <= cell.utterance.label_count;
    return cell;
}

// The class that a transducer's emission stands for; -1 if there is no next label.
DEVICE int column_of(const Batch& batch, int emission, int label) {
    if (emission == LABEL) return label;
    return emission < TOKEN_EMISSIONS ? batch.blank - (emission - BLANK) : batch.tokens + emission - TOKEN_EMISSIONS;
}

// What sigma and the delay penalty add to a transducer's emission.
DEVICE double bonus(const Batch& batch, int emission, const Cell& cell) {
    if (emission >= TOKEN_EMISSIONS) return 0;
    if (emission != LABEL) return -batch.sigma;
    return batch.delay_penalty * (0.5 * (cell.utterance.frame_count - 1) - cell.t) - batch.sigma;
}

// The score of a frame that passes in a gap, from the live cell (t, u). This is the arc that has no terms.
DEVICE double gap_score(const Batch& batch, int b, int t, int u) {
    if (!batch.gaps || !batch.gaps[(long long)b * batch.gap_columns + u]) return -infinity();
    if (batch.band_starts && unsigned(u - batch.band_starts[(long long)b * batch.max_frames + t]) >= batch.span)
        return -infinity();
    return -batch.gap_penalty;
}

// The last frame that the arc can leave.
DEVICE int last_frame_of(const Batch& batch, const Arc& arc, const Utterance& utterance) {
    return utterance.frame_count - (arc.dt == 0 ? 1 : arc.dt + !(arc.may_end || batch.open_end));
}

// Whether the arc can leave (t, u). If so, every emission that it reads has been written.
DEVICE bool leaves(const Batch& batch, const Arc& arc, const Utterance& utterance, int t, int u) {
    return t >= 0 && u >= 0 && t <= last_frame_of(batch, arc, utterance) && u <= last_node(utterance) - arc.du;
}

DEVICE double term_of(const Batch& batch, const Arc& arc, int term, long long source) {
    return batch.emissions[source + (long long)arc.ahead[term] * batch.u_stride].of[arc.emission[term]];
}

DEVICE double score_of(const Batch& batch, const Arc& arc, long long source) {
    const double first = term_of(batch, arc, 0, source);
    return arc.terms > 1 ? first + term_of(batch, arc, 1, source) : first;
}

// The probability that a path takes the arc from (t, u), given that log_total is finite.
DEVICE real posterior(const Batch& batch, const Arc& arc, const Cell& cell, int u, double log_total) {
    if (!leaves(batch, arc, cell.utterance, cell.t, u)) return 0;
    const long long source = slot_of(batch, cell.b, cell.t, u);
    const double after = batch.beta[source + slot_of(batch, 0, arc.dt, arc.du)];
    const real through = real(batch.alpha[source] - log_total + score_of(batch, arc, source) + after);
    return exponential(smaller(through, real(0)));  // Rounding in a huge loss must not become a huge gradient.
}
