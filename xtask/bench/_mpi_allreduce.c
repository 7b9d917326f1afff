/* Times MPI_Allreduce as `shardwright bench` times ours: the median over batches of the slowest
 * rank's mean time for a call.
 *
 * usage: PROGRAM in-place|out-of-place BYTES...    prints "BYTES SECONDS" for each size
 *        PROGRAM sum LEAVES_FILE LEAVES RESULT_FILE  adds f32 leaves, dealt evenly to the ranks */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCHES = 15 };
static const double BATCH_SECONDS = 0.01, WARM_UP_SECONDS = 0.15;

static double batch(const void *input, float *output, int count, int calls) {
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int call = 0; call < calls; call++)
        MPI_Allreduce(input, output, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    double seconds = (MPI_Wtime() - start) / calls;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median_seconds(int in_place, int count) {
    float *input = malloc(sizeof(float) * count), *output = malloc(sizeof(float) * count);
    for (int i = 0; i < count; i++) input[i] = output[i] = 1.0f + i % 7;
    const void *source = in_place ? MPI_IN_PLACE : input;
    int calls = 1;
    for (double warm = 0; warm < WARM_UP_SECONDS;) {
        double seconds = batch(source, output, count, calls), fitting = BATCH_SECONDS / seconds;
        warm += seconds * calls;
        calls = fitting < 1 ? 1 : fitting > 4.0 * calls ? 4 * calls : fitting;
    }
    double times[BATCHES];
    for (int i = 0; i < BATCHES; i++) times[i] = batch(source, output, count, calls);
    qsort(times, BATCHES, sizeof(double), ascending);
    free(input);
    free(output);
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

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (argc == 5 && !strcmp(argv[1], "sum")) {
        sum(argv[2], atoi(argv[3]), argv[4], rank, ranks);
    } else {
        for (int i = 2; i < argc; i++) {
            double seconds = median_seconds(!strcmp(argv[1], "in-place"), atol(argv[i]) / sizeof(float));
            if (rank == 0) printf("%s %.9g\n", argv[i], seconds);
        }
    }
    return MPI_Finalize();
}
