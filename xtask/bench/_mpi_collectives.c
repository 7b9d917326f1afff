/* Times MPI's collectives as `shardwright bench` times ours: the median over batches of the slowest
 * rank's mean time for a call.
 *
 * usage: PROGRAM in-place|out-of-place ROTATE BYTES[,BYTES]... [COLLECTIVE]  prints the seconds for
 *            each size, taking turns among as many buffers as make up ROTATE bytes. The collectives
 *            `bare` and `staged` are the all-reduces of _mpi_limits.h, and need out-of-place
 *        PROGRAM sum LEAVES_FILE LEAVES RESULT_FILE  adds f32 leaves, dealt evenly to the ranks */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "_mpi_limits.h"

enum { BATCHES = 15 };
static const double BATCH_SECONDS = 0.01, WARM_UP_SECONDS = 0.15;

enum collective { ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, ALL_TO_ALL, BARE, STAGED, COLLECTIVES };
static const char *const NAMES[COLLECTIVES] = {"all-reduce", "reduce-scatter", "all-gather", "all-to-all", "bare", "staged"};

struct buffers {
    enum collective collective;
    int rank, ranks;
    float *inputs, *outputs; /* There are no inputs in place. */
    size_t count, stride, turns, turn;
};

/* `count` is that of the whole buffer, or of a rank's input to an all-to-all. */
static void run(const struct buffers *all, const void *input, float *output) {
    int each = all->count / all->ranks;
    switch (all->collective) {
    case REDUCE_SCATTER: MPI_Reduce_scatter_block(input, output, each, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); break;
    case ALL_GATHER: MPI_Allgather(input, each, MPI_FLOAT, output, each, MPI_FLOAT, MPI_COMM_WORLD); break;
    case ALL_TO_ALL: MPI_Alltoall(input, each, MPI_FLOAT, output, each, MPI_FLOAT, MPI_COMM_WORLD); break;
    case BARE:
    case STAGED:
        least_all_reduce(output, all->inputs, all->count, all->rank, all->ranks, all->collective == STAGED);
        break;
    default: MPI_Allreduce(input, output, all->count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    }
}

static double batch(struct buffers *all, int calls) {
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int call = 0; call < calls; call++) {
        all->turn = all->turn + 1 < all->turns ? all->turn + 1 : 0;
        size_t at = all->turn * all->stride;
        const void *input = all->inputs ? all->inputs + at : MPI_IN_PLACE;
        run(all, input, all->outputs + at);
    }
    double seconds = (MPI_Wtime() - start) / calls;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Each buffer starts a cache line, as ours do. */
static float *filled(size_t count) {
    float *values = aligned_alloc(64, sizeof(float) * count);
    for (size_t i = 0; i < count; i++) values[i] = 1.0f + i % 7;
    return values;
}

static void check_least(const struct buffers *all) {
    for (size_t i = 0; i < all->count; i++) all->outputs[i] = all->rank + i % 1021;
    run(all, all->inputs, all->outputs);
    for (size_t i = 0; i < all->count; i++)
        if (all->outputs[i] != all->ranks * (i % 1021 + (all->ranks - 1) / 2.0)) MPI_Abort(MPI_COMM_WORLD, 1);
}

static double median_seconds(enum collective collective, int rank, int ranks, int in_place, size_t count,
                             size_t rotate) {
    size_t stride = (count + 15) / 16 * 16, turns = rotate > stride ? (rotate + stride - 1) / stride : 1;
    float *inputs = in_place ? NULL : filled(stride * turns);
    struct buffers all = {collective, rank, ranks, inputs, filled(stride * turns), count, stride, turns, 0};
    int calls = 1;
    for (double warm = 0; warm < WARM_UP_SECONDS;) {
        double seconds = batch(&all, calls), fitting = BATCH_SECONDS / seconds;
        warm += seconds * calls;
        calls = fitting < 1 ? 1 : fitting > 4.0 * calls ? 4 * calls : fitting;
    }
    double times[BATCHES];
    for (int i = 0; i < BATCHES; i++) times[i] = batch(&all, calls);
    if (collective >= BARE) check_least(&all);
    qsort(times, BATCHES, sizeof(double), ascending);
    free(all.inputs);
    free(all.outputs);
    return times[BATCHES / 2];
}

/* The usual way: each rank adds its own leaves from left to right, and MPI adds the ranks. */
static void sum(const char *leaves_path, int leaves, const char *result_path, int rank, int ranks) {
    FILE *file = fopen(leaves_path, "rb");
    if (!file) MPI_Abort(MPI_COMM_WORLD, 1);
    fseek(file, 0, SEEK_END);
    size_t count = ftell(file) / sizeof(float) / leaves;
    float *leaf = malloc(sizeof(float) * count), *total = calloc(count, sizeof(float));
    fseek(file, sizeof(float) * count * (leaves / ranks * rank), SEEK_SET);
    for (int i = 0; i < leaves / ranks; i++) {
        if (fread(leaf, sizeof(float), count, file) != count) MPI_Abort(MPI_COMM_WORLD, 1);
        for (size_t j = 0; j < count; j++) total[j] += leaf[j];
    }
    MPI_Allreduce(MPI_IN_PLACE, total, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) {
        FILE *result = fopen(result_path, "wb");
        if (!result || fwrite(total, sizeof(float), count, result) != count || fclose(result))
            MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static enum collective named(const char *name) {
    for (int collective = 0; collective < COLLECTIVES; collective++)
        if (!strcmp(name, NAMES[collective])) return collective;
    MPI_Abort(MPI_COMM_WORLD, 1);
    return COLLECTIVES;
}

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (argc == 5 && !strcmp(argv[1], "sum")) {
        sum(argv[2], atoi(argv[3]), argv[4], rank, ranks);
    } else {
        size_t rotate = atol(argv[2]) / sizeof(float);
        int in_place = !strcmp(argv[1], "in-place");
        for (char *sizes = argv[3]; *sizes; sizes += *sizes == ',') {
            size_t count = strtoul(sizes, &sizes, 10) / sizeof(float);
            enum collective collective = argc > 4 ? named(argv[4]) : ALL_REDUCE;
            double seconds = median_seconds(collective, rank, ranks, in_place, count, rotate);
            if (rank == 0) printf("%.9g\n", seconds);
        }
    }
    return MPI_Finalize();
}
