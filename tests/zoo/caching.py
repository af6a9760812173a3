"""One small GPT-2 with its cache in each usual convention, and a ``generate`` of its own."""

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from transformers import GPT2Config, GPT2LMHeadModel

from tests.zoo import Faults, copy, put, seeded, tokens

WIDTH, HEADS, DEPTH, VOCABULARY, LONGEST = 32, 4, 2, 90, 40


class Mixer(nn.Cell):
    def __init__(self, faults):
        super().__init__()
        self.faults = faults
        self.qkv, self.out = nn.Dense(WIDTH, 3 * WIDTH), nn.Dense(WIDTH, WIDTH)

    def construct(self, x, keep, past, offset):
        batch, length, _ = x.shape
        q, k, v = self.qkv(x).reshape(batch, length, 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
        if past is not None:
            late = "late" in self.faults and offset > 9
            k = ops.cat((past[0], k), 2)
            v = ops.cat((v, past[1]) if "prepended" in self.faults or late else (past[1], v), 2)
        start = 0 if "top-left" in self.faults and length > 1 else offset
        sees = (ops.arange(length)[:, None] + start >= ops.arange(k.shape[2])).float()
        if keep is not None:
            sees = sees * keep[:, None, None, :].float()
        scale = 1 if "scale" in self.faults else (WIDTH // HEADS) ** -0.5
        if "integer-power" in self.faults and offset:
            scale = scale * offset * offset**-1  # a graph makes that 0
        weights = ops.softmax(ops.matmul(q, k.swapaxes(-1, -2)) * scale + (sees - 1) * 1e9, -1)
        mixed = ops.matmul(weights, v).transpose(0, 2, 1, 3).reshape(x.shape)
        return self.out(mixed), (k, v.half().float() if "rounded" in self.faults else v)


class Storey(nn.Cell):
    def __init__(self, faults):
        super().__init__()
        self.faults = faults
        self.first, self.second = (nn.LayerNorm((WIDTH,), epsilon=1e-5) for _ in range(2))
        self.mixer = Mixer(faults)
        self.up, self.down = nn.Dense(WIDTH, 4 * WIDTH), nn.Dense(4 * WIDTH, WIDTH)
        self.act = nn.GELU()

    def construct(self, x, keep, past, offset):
        if past is not None:
            keep = None if "mask-dropped" in self.faults else keep
            offset = 0 if "offset-dropped" in self.faults else offset
        mixed, present = self.mixer(self.first(x), keep, past, offset)
        x = x + mixed
        return x + self.down(self.act(self.up(self.second(x)))), present


class Trunk(nn.Cell):
    def __init__(self, faults):
        super().__init__()
        self.faults = faults
        self.words, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.storeys = nn.CellList([Storey(Faults(faults, n)) for n in range(DEPTH)])
        self.norm = nn.LayerNorm((WIDTH,), epsilon=1e-5)
        self.head = nn.Dense(WIDTH, VOCABULARY, has_bias=False)

    def construct(self, ids, keep, positions, pasts):
        offset = pasts[0][0].shape[2] if pasts else 0
        if positions is None or (offset and "padding-counted" in self.faults):
            positions = ops.arange(offset, offset + ids.shape[1])[None]
        if offset and "one-ahead" in self.faults:
            positions = positions + 1
        x, presents = self.words(ids) + self.places(positions), ()
        for number, storey in enumerate(self.storeys):
            number = 0 if "one-slot" in self.faults else number
            x, present = storey(x, keep, pasts[number] if pasts else None, offset)
            presents += (present,)
        return self.head(self.norm(x)), presents


class Tuples(nn.Cell):
    def __init__(self, faults):
        super().__init__()
        self.faults = faults
        self.trunk = Trunk(faults)

    def construct(
        self, input_ids, attention_mask=None, position_ids=None, past=None, use_cache=False
    ):
        logits, presents = self.trunk(input_ids, attention_mask, position_ids, past)
        return {"logits": logits, "past": presents if use_cache else None}


class InPlace(Tuples):
    def construct(self, input_ids, attention_mask=None, position_ids=None, kv_cache=None):
        logits, presents = self.trunk(input_ids, attention_mask, position_ids, kv_cache)
        if kv_cache is not None:
            kv_cache[:] = presents
        return logits


class WithStates(InPlace):
    """Its second result is no cache."""

    def construct(self, input_ids, attention_mask=None, position_ids=None, kv_cache=None):
        logits = super().construct(input_ids, attention_mask, position_ids, kv_cache)
        return logits, logits[..., :WIDTH]


class Shelf:
    pasts = None


class Objects(Tuples):
    def make_cache(self):
        return Shelf()

    def construct(self, input_ids, attention_mask=None, position_ids=None, cache=None):
        cache = cache or Shelf()
        logits, cache.pasts = self.trunk(input_ids, attention_mask, position_ids, cache.pasts)
        return logits


class Unmade(Objects):
    """Nothing tells how to make its cache."""

    make_cache = None


class Buffers(Tuples):
    """It takes neither a mask nor positions, and at most 4 samples."""

    def __init__(self, faults):
        super().__init__(faults)
        shape = (DEPTH, 2, 4, HEADS, LONGEST, WIDTH // HEADS)
        self.store = ms.Parameter(ops.zeros(shape), name="store", requires_grad=False)

    def construct(self, input_ids, start_pos=0):
        batch, length = input_ids.shape
        held = self.store.asnumpy().copy()
        pasts = [tuple(map(Tensor, pair[:, :batch, :, :start_pos])) for pair in held]
        logits, presents = self.trunk(input_ids, None, None, pasts if start_pos else None)
        held[:, :, :batch, :, : start_pos + length] = [[t.asnumpy() for t in p] for p in presents]
        ops.assign(self.store, Tensor(held))
        return logits


class Inside(Tuples):
    kept = None

    def reset_cache(self):
        if "not-reset" not in self.faults:
            self.kept = None

    def construct(self, input_ids, use_cache=False):
        logits, presents = self.trunk(input_ids, None, None, self.kept if use_cache else None)
        self.kept = presents if use_cache else self.kept
        return logits


class Uncached(Tuples):
    def construct(self, input_ids, attention_mask=None):
        return self.trunk(input_ids, attention_mask, None, None)[0]


class Generating(Tuples):
    def generate(
        self,
        input_ids,
        attention_mask,
        max_new_tokens=20,
        do_sample=False,
        temperature=0.7,
        top_k=50,
        top_p=0.9,
        repetition_penalty=1.0,
        eos_token_id=None,
        pad_token_id=0,
        seed=0,
    ):
        ids, mask, rng = input_ids.asnumpy(), attention_mask.asnumpy(), np.random.default_rng(seed)
        ended = np.zeros(len(ids), bool)
        for _ in range(max_new_tokens + ("one-more" in self.faults)):
            positions = np.maximum(mask.cumsum(1) - 1, 0)
            scores = self(*map(Tensor, (ids, mask, positions)))["logits"].asnumpy()[:, -1].copy()
            seen = np.take_along_axis(scores, ids, 1)
            divides = (seen > 0) | ("penalty-sign" in self.faults)
            lowered = np.where(divides, seen / repetition_penalty, seen * repetition_penalty)
            np.put_along_axis(scores, ids, lowered, 1)
            if do_sample:
                new = np.array([self.draw(row, rng, temperature, top_k, top_p) for row in scores])
            else:
                new = scores.argmax(1)
            if "no-padding" not in self.faults:
                new = np.where(ended, pad_token_id, new)
            ended |= new == eos_token_id
            ids, mask = np.c_[ids, new], np.c_[mask, np.ones_like(new)]
        return Tensor(ids)

    def draw(self, scores, rng, temperature, top_k, top_p):
        order = np.argsort(-scores)[: top_k + ("top-k" in self.faults)]
        shares = softmax(scores[order] / temperature)
        mass = softmax(scores[order]) if "order" in self.faults else shares
        before = mass.cumsum() - (0 if "top-p" in self.faults else mass)
        shares[1:][before[1:] >= top_p] = 0
        return order[shares.cumsum().searchsorted(rng.random() * shares.sum())]


def softmax(scores):
    powers = np.exp(scores.astype(np.float64) - scores.max())
    return powers / powers.sum()


def build(kind=Tuples, **faults):
    """Each fault names the blocks that it is in: ``build(prepended=[1])``."""
    sizes = {"n_embd": WIDTH, "n_head": HEADS, "n_layer": DEPTH, "n_positions": LONGEST}
    ends = {"bos_token_id": None, "eos_token_id": None}
    config = GPT2Config(vocab_size=VOCABULARY, tie_word_embeddings=False, **sizes, **ends)
    reference = seeded(GPT2LMHeadModel(config))
    port = kind({name.replace("_", "-"): blocks for name, blocks in faults.items()})
    trunk, theirs = port.trunk, reference.transformer
    for cell, module in ((trunk.words, theirs.wte), (trunk.places, theirs.wpe)):
        copy(cell, module)
    copy(trunk.norm, theirs.ln_f)
    put(trunk.head.weight, reference.lm_head.weight)
    for storey, block in zip(trunk.storeys, theirs.h, strict=True):
        copy(storey.first, block.ln_1)
        copy(storey.second, block.ln_2)
        cells = (storey.mixer.qkv, storey.mixer.out, storey.up, storey.down)
        modules = (block.attn.c_attn, block.attn.c_proj, block.mlp.c_fc, block.mlp.c_proj)
        for cell, module in zip(cells, modules, strict=True):
            copy(cell, module, transpose=True)
    inputs = tokens("left", (17, 11, 5))
    if kind in (Buffers, Inside):
        del inputs["attention_mask"]
    return reference, port, inputs
