// Makes vLLM's shared-memory all-reduce callable without the rest of vLLM.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

int64_t init_shm_manager(const std::string& name, int64_t ranks, int64_t rank, int64_t threads);
std::string join_shm_manager(int64_t handle, const std::string& name);
void shm_allreduce(int64_t handle, at::Tensor& data);

TORCH_LIBRARY(vllm_shm, library) {
    library.def("init", &init_shm_manager);
    library.def("join", &join_shm_manager);
    library.def("all_reduce", &shm_allreduce);
}
