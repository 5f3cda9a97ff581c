"""llama.cpp through its C interface, at each of the settings that can be its fastest.

Set GGUF to Granite as a bf16 file, made by `convert_hf_to_gguf.py` from llama-cpp-python's source
archive. The other types are made beside it. Without it, this peer is shown as skipped.
"""

import ctypes
import os
import re
import weakref
from collections import deque
from itertools import product
from pathlib import Path

import numpy as np
import torch

from numbakern.speedtest.timing import Skip

SETTINGS = {
    f"llama.cpp, {'repacked' if repacks else 'plain'}{', flash' * flash}": (repacks, flash)
    for repacks, flash in product((True, False), repeat=2)
}
_quiet, _log = [], deque(maxlen=9999)


def _library():
    import llama_cpp

    if not _quiet:
        _quiet.append(llama_cpp.llama_log_callback(lambda _, line, __: _log.append(line)))
        llama_cpp.llama_log_set(_quiet[0], None)
        llama_cpp.llama_backend_init()
    return llama_cpp


def granite(kind):
    if not (source := os.environ.get("GGUF")):
        raise Skip("GGUF is not set")
    if not (path := Path(source).with_suffix(f".{kind}.gguf")).exists():
        c = _library()
        parameters = c.llama_model_quantize_default_params()
        parameters.ftype = getattr(c, f"LLAMA_FTYPE_MOSTLY_{kind}")
        c.llama_model_quantize(source.encode(), bytes(path), ctypes.byref(parameters))
    return path


class Llama:
    """A context for `sequences` of up to `room` tokens each."""

    def __init__(self, path, room, repacks=True, flash=True, sequences=1, is_unified=False):
        c = self.c = _library()
        loading, running = c.llama_model_default_params(), c.llama_context_default_params()
        loading.use_extra_bufts, running.flash_attn_type = repacks, int(flash)
        running.n_ctx, running.n_seq_max = room * sequences, sequences
        running.kv_unified, running.swa_full = is_unified, False  # as its own programs have it
        running.n_threads = running.n_threads_batch = torch.get_num_threads()
        model = self._model = c.llama_model_load_from_file(bytes(path), loading)
        if not model:
            raise RuntimeError(f"llama.cpp refuses {path}")
        self.context, self.length = c.llama_init_from_model(model, running), 0
        self.vocabulary = c.llama_vocab_n_tokens(c.llama_model_get_vocab(model))
        self.batch = c.llama_batch_init(running.n_batch, 0, 1)
        weakref.finalize(
            self, lambda context=self.context: (c.llama_free(context), c.llama_model_free(model))
        )

    def adapt(self, path):
        c = self.c
        if not (adapter := c.llama_adapter_lora_init(self._model, bytes(path))):
            raise RuntimeError(f"llama.cpp refuses the adapter {path}")
        adapters, scales = (c.llama_adapter_lora_p_ctypes * 1)(adapter), (ctypes.c_float * 1)(1)
        c.llama_set_adapters_lora(self.context, adapters, 1, scales)

    def tokenize(self, text):
        """With no token put around it, and with special ones read as such."""
        vocabulary, data = self.c.llama_model_get_vocab(self._model), text.encode()
        room = (self.c.llama_token * (len(data) + 8))()
        return room[: self.c.llama_tokenize(vocabulary, data, len(data), room, len(room), 0, 1)]

    def clear(self):
        self.c.llama_memory_clear(self.c.llama_get_memory(self.context), False)
        self.length = 0

    def feed(self, rows, keeps_all=False):
        """Lists of up to 2,048 tokens in all. Returns the logits of each one's last, or of all."""
        batch, places = self.batch, list(product(range(len(rows)), range(len(rows[0]))))
        batch.n_tokens = len(places)
        for i, (sequence, place) in enumerate(places):
            batch.token[i], batch.pos[i] = rows[sequence][place], self.length + place
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
            batch.logits[i] = keeps_all or place == len(rows[0]) - 1
        if self.c.llama_decode(self.context, batch):
            raise RuntimeError("llama.cpp could not decode")
        self.length += len(rows[0])
        shape = len(places) if keeps_all else len(rows), self.vocabulary
        return np.ctypeslib.as_array(self.c.llama_get_logits(self.context), shape)

    def generate(self, rows, new_tokens):
        for _ in range(new_tokens):
            rows = self.feed(rows).argmax(1)[:, None].tolist()

    def save(self):
        room = (ctypes.c_uint8 * self.c.llama_state_seq_get_size(self.context, 0))()
        self.c.llama_state_seq_get_data(self.context, room, len(room), 0)
        return room, self.length

    def restore(self, state, sequence=0):
        room, self.length = state
        if not self.c.llama_state_seq_set_data(self.context, room, len(room), sequence):
            raise RuntimeError("llama.cpp could not restore its cache")


def cache_bytes(path, room):
    """Its keys, values and recurrent states, as its log gives them."""
    _log.clear()
    Llama(path, room, repacks=False)
    sizes = re.findall(rb"CPU (?:KV|RS) buffer size = *([\d.]+) MiB", b"".join(_log))
    return sum(map(float, sizes)) * 2**20


def repeated(path, tokens, times, flash):
    """The state of a context that holds the keys and values of `tokens` so many times over."""
    model = Llama(path, len(tokens) * times, flash=flash, sequences=2, is_unified=True)
    model.feed([tokens])
    c, piece, memory = model.c, model.save(), model.c.llama_get_memory(model.context)
    for start in range(len(tokens), len(tokens) * times, len(tokens)):
        model.restore(piece, sequence=1)
        c.llama_memory_seq_add(memory, 1, -1, -1, start)
        c.llama_memory_seq_cp(memory, 1, 0, -1, -1)
        c.llama_memory_seq_rm(memory, 1, -1, -1)
    model.length = c.llama_memory_seq_pos_max(memory, 0) + 1
    return model.save()
