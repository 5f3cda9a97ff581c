"""An int8 Mixtral with the names, arguments and cache of gpt-fast's, and random weights."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional

TINY = {"dim": 64, "intermediate_size": 96, "n_head": 4, "n_local_heads": 2, "vocab_size": 50}


def _add_codes(module, codes, scales, *shape):
    words = torch.empty(*shape[:-1], shape[-1] // 8, dtype=torch.int64).random_(-(2**63), None)
    module.register_buffer(codes, words.view(torch.int8))
    module.register_buffer(scales, (torch.rand(shape[:-1]) + 0.5) / 73 / shape[-1] ** 0.5)


class Projection(nn.Module):
    def __init__(self, rows, channels):
        super().__init__()
        _add_codes(self, "weight", "scales", rows, channels)

    def forward(self, x):
        return self.scales * functional.linear(x, self.weight.to(x.dtype))


class Experts(nn.Module):
    def __init__(self, count, inner, dim):
        super().__init__()
        for n, shape in zip("123", [(inner, dim), (dim, inner), (inner, dim)], strict=True):
            _add_codes(self, f"w{n}", f"scales{n}", count, *shape)

    def forward(self, x, picks):
        gate = torch.einsum("td,taid->tai", x, self.w1.to(x.dtype)[picks]) * self.scales1[picks]
        up = torch.einsum("td,taid->tai", x, self.w3.to(x.dtype)[picks]) * self.scales3[picks]
        down = torch.einsum("tai,tadi->tad", functional.silu(gate) * up, self.w2.to(x.dtype)[picks])
        return down * self.scales2[picks]


class Mixture(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.gate, self.num_activated_experts = nn.Linear(c.dim, c.num_experts, bias=False), 2
        self.cond_ffn = Experts(c.num_experts, c.intermediate_size, c.dim)

    def forward(self, x):
        shares, picks = self.gate(rows := x.flatten(0, 1)).softmax(-1).topk(2)
        shares = shares / shares.sum(-1, keepdim=True)
        return torch.einsum("tad,ta->td", self.cond_ffn(rows, picks), shares).view_as(x)


class Norm(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.rand(dim) + 0.5), 1e-5

    def forward(self, x):
        size = (x.float().square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return self.weight * (x * size).to(x.dtype)


class StaticCache(nn.Module):
    def __init__(self, shape, dtype):
        super().__init__()
        for name in ("k_cache", "v_cache"):
            self.register_buffer(name, torch.zeros(shape, dtype=dtype))

    def update(self, places, keys, values):
        self.k_cache[:, :, places], self.v_cache[:, :, places] = keys, values
        return self.k_cache, self.v_cache


def turned(x, turns):
    (a, b), (cos, sin) = x.float().unflatten(-1, (-1, 2)).unbind(-1), turns.unbind(-1)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.dim, self.n_head, self.n_local_heads = c.dim, c.n_head, c.n_local_heads
        self.head_dim, self.kv_cache = c.dim // c.n_head, None
        self.wqkv = Projection(c.dim + 2 * c.n_local_heads * self.head_dim, c.dim)
        self.wo = Projection(c.dim, c.dim)

    def forward(self, x, turns, mask, places):
        heads = self.wqkv(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
        q, k, v = heads.split([self.n_head, self.n_local_heads, self.n_local_heads], 1)
        held = self.kv_cache.update(places, turned(k, turns), v)
        k, v = (t.repeat_interleave(self.n_head // self.n_local_heads, 1) for t in held)
        mixed = functional.scaled_dot_product_attention(turned(q, turns), k, v, mask)
        return self.wo(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.attention, self.block_sparse_moe = Attention(c), Mixture(c)
        self.attention_norm, self.ffn_norm = Norm(c.dim), Norm(c.dim)

    def forward(self, x, places, turns, mask):
        x = x + self.attention(self.attention_norm(x), turns, mask, places)
        return x + self.block_sparse_moe(self.ffn_norm(x))


class Mixtral(nn.Module):
    def __init__(self, num_experts=8, **sizes):
        super().__init__()
        c = self.config = SimpleNamespace(num_experts=num_experts, **TINY | sizes)
        self.tok_embeddings, self.freqs_cis = nn.Embedding(c.vocab_size, c.dim), None
        self.layers = nn.ModuleList([Layer(c), Layer(c)])
        self.norm, self.output = Norm(c.dim), Projection(c.vocab_size, c.dim)

    def setup_caches(self, max_batch_size, max_seq_length):
        width = self.config.dim // self.config.n_head
        shape = (max_batch_size, self.config.n_local_heads, max_seq_length, width)
        for layer in self.layers:
            layer.attention.kv_cache = StaticCache(shape, self.norm.weight.dtype)
        angles = torch.arange(max_seq_length)[:, None] / 1e6 ** (torch.arange(0, width, 2) / width)
        self.freqs_cis = torch.stack([angles.cos(), angles.sin()], -1).bfloat16()
        self.causal_mask = torch.ones(max_seq_length, max_seq_length, dtype=torch.bool).tril()

    def forward(self, idx, input_pos=None):
        x, turns = self.tok_embeddings(idx), self.freqs_cis[input_pos]
        for layer in self.layers:
            x = layer(x, input_pos, turns, self.causal_mask[input_pos][None, None])
        return self.output(self.norm(x))
