// Gives llama.cpp an interface that ctypes can call without knowing the layout of its structs.

#include <cstdint>
#include <cstdio>

#include "llama.h"

namespace {

void LogErrors(ggml_log_level level, const char* text, void* /*unused*/) {
  if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
}

}  // namespace

// A model and its cache. They last as long as the process.
struct Session {
  llama_context* context;
  llama_batch_ext* batch;
};

// Returns null if llama.cpp refuses the file or the settings.
extern "C" Session* Open(const char* path, int positions, int threads, bool flash_attention,
                         int cache_type, bool repack, bool map_file) {
  llama_log_set(LogErrors, nullptr);
  llama_backend_init();
  llama_model_params loading = llama_model_default_params();
  loading.use_extra_bufts = repack;
  loading.load_mode = map_file ? LLAMA_LOAD_MODE_MMAP : LLAMA_LOAD_MODE_NONE;
  llama_model* model = llama_model_load_from_file(path, loading);
  if (model == nullptr) return nullptr;

  llama_context_params running = llama_context_default_params();
  running.n_ctx = positions;
  running.n_threads = running.n_threads_batch = threads;
  running.flash_attn_type =
      flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  running.type_k = running.type_v = static_cast<ggml_type>(cache_type);
  running.no_perf = true;
  llama_context* context = llama_init_from_model(model, running);
  return context == nullptr ? nullptr : new Session{context, llama_batch_ext_init(context)};
}

// Reads tokens from position `start` on, and returns the logits that follow the last, or null if
// that fails. A start of 0 begins a new text.
extern "C" const float* Read(Session* session, const int32_t* tokens, int count, int start) {
  if (start == 0) llama_memory_clear(llama_get_memory(session->context), /*data=*/false);
  llama_batch_ext_clear(session->batch);
  for (int i = 0; i < count; ++i) {
    const llama_pos position = start + i;
    if (llama_batch_ext_add_token(session->batch, /*seq_id=*/0, tokens[i]) != i) return nullptr;
    llama_batch_ext_set_pos(session->batch, i, &position);
  }
  llama_batch_ext_set_output_logits(session->batch, count - 1, true);
  if (llama_process(session->context, LLAMA_PROCESS_TYPE_DECODE, session->batch) != 0) {
    return nullptr;
  }
  return llama_get_logits_ith(session->context, -1);
}
