/* The least that an all-reduce on MPI's point-to-point calls can do, for a power of two of ranks.
 * It shows how much of our time is the price of comparing calls and of staging, whatever the code. */

enum { CALL_BYTES = 120, SMALL_COUNT = 4096, EAGER_BYTES = 63 << 10, PIECE_COUNT = 1 << 18, MOST_PARTS = 16 };

/* A staged message travels in parts that MPI sends without asking, which is the faster way for it. */
static void swap(int peer, const void *sent, void *received, size_t bytes, int in_parts) {
    MPI_Request requests[2 * MOST_PARTS];
    size_t step = in_parts ? EAGER_BYTES : bytes;
    int count = 0;
    for (size_t at = 0; at < bytes; at += step) {
        int len = bytes - at < step ? bytes - at : step;
        MPI_Irecv((char *)received + at, len, MPI_BYTE, peer, 0, MPI_COMM_WORLD, &requests[count++]);
        MPI_Isend((const char *)sent + at, len, MPI_BYTE, peer, 0, MPI_COMM_WORLD, &requests[count++]);
    }
    MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
}

static void add(float *restrict sums, const float *restrict terms, size_t count) {
    for (size_t i = 0; i < count; i++) sums[i] += terms[i];
}

/* Halves and doubles `buffer`. If it is `staged`, MPI only touches `spare`. */
static void halve(float *buffer, float *spare, size_t count, int rank, int ranks, int staged) {
    float *work = staged ? spare : buffer, *arrived = spare;
    size_t start = 0, len = count;
    for (int distance = 1; distance < ranks; distance *= 2) {
        len /= 2;
        size_t given = start + (rank & distance ? 0 : len);
        start += rank & distance ? len : 0;
        if (staged && distance == 1) {
            arrived = memcpy(work + given, buffer + given, sizeof(float) * len);
            swap(rank ^ 1, work + given, work + start, sizeof(float) * len, staged);
            add(work + start, buffer + start, len);
        } else {
            swap(rank ^ distance, work + given, arrived, sizeof(float) * len, staged);
            add(work + start, arrived, len);
        }
    }
    for (int distance = ranks / 2; distance > 0; distance /= 2, len *= 2) {
        size_t other = rank & distance ? start - len : start + len;
        swap(rank ^ distance, work + start, work + other, sizeof(float) * len, staged);
        start = other < start ? other : start;
    }
    if (staged) memcpy(buffer, work, sizeof(float) * count);
}

/* `spare` is as long as `buffer`. A `staged` one that is large first swaps a description of the call. */
static void least_all_reduce(float *buffer, float *spare, size_t count, int rank, int ranks, int staged) {
    static char call[CALL_BYTES], other_call[CALL_BYTES];
    for (int distance = 1; distance < ranks; distance *= 2) {
        if (count <= SMALL_COUNT) {
            swap(rank ^ distance, buffer, spare, sizeof(float) * count, 0);
            add(buffer, spare, count);
        } else if (staged) {
            swap(rank ^ distance, call, other_call, CALL_BYTES, 0);
        }
    }
    size_t piece = staged && count > PIECE_COUNT ? PIECE_COUNT : count;
    for (size_t at = 0; count > SMALL_COUNT && at < count; at += piece)
        halve(buffer + at, spare, piece, rank, ranks, staged);
}
