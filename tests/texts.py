"""Small models of tables and texts, whose right explanation is known."""

from types import SimpleNamespace

import torch
from torch import nn

PAD, CLS, GOOD, BAD = 0, 1, 2, 3
VOCABULARY_SIZE = 60
_WORDS = "? lives in and is a speaks likes Anna Bo Paris Rome cook judge French food"


def sentence(n_tokens, seed=0):
    """Return [CLS] and neutral words, but for GOOD in third place and BAD in the last but one."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(BAD + 1, VOCABULARY_SIZE, (1, n_tokens), generator=generator)
    ids[0, [0, 2, -2]] = torch.tensor([CLS, GOOD, BAD])
    return ids


def reference(ids):
    return ids.masked_fill(ids != CLS, PAD)


def padded(*sentences):
    return nn.utils.rnn.pad_sequence([ids[0] for ids in sentences], batch_first=True)


class Sentiment(nn.Module):
    """Its logit is the sum of the words' weights: 3 for GOOD, -2 for BAD, and little for others."""

    def __init__(self, two_columns=True):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.word_weights = 0.1 * torch.randn(VOCABULARY_SIZE, generator=generator)
        self.word_weights[[PAD, GOOD, BAD]] = torch.tensor([0.0, 3.0, -2.0])
        vectors = torch.randn(VOCABULARY_SIZE, 4, generator=generator)
        vectors[:, 0] = self.word_weights - vectors[:, 1]
        self.embedding = nn.Embedding.from_pretrained(vectors, freeze=False)
        self.two_columns = two_columns
        self.eval()

    def forward(self, ids):
        assert ids.dtype == torch.long
        return self.from_embeddings(self.embedding(ids))

    def from_embeddings(self, embeddings):
        logit = embeddings[..., :2].sum((1, 2))[:, None]
        return torch.cat([torch.zeros_like(logit), logit], 1) if self.two_columns else logit


def tiny_bert(task="BertForSequenceClassification"):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=VOCABULARY_SIZE, num_hidden_layers=2, initializer_range=0.3, **sizes
    )
    return getattr(transformers, task)(config).eval()


class Linear(nn.Module):
    """Its one column is a weighted sum of a table's."""

    def __init__(self, weights, bias=0.0):
        super().__init__()
        self.weights = nn.Parameter(torch.as_tensor(weights))
        self.bias = bias
        self.eval()

    def forward(self, rows):
        return (rows @ self.weights + self.bias)[:, None]


class Words:
    """This tokenizer splits at spaces."""

    vocabulary = tuple(_WORDS.split())

    def encode(self, text, return_tensors=None, **_):
        ids = [self.vocabulary.index(word) for word in text.split()]
        return torch.tensor([ids]) if return_tensors else ids

    def convert_ids_to_tokens(self, ids):
        return [self.vocabulary[int(each)] for each in ids]

    def convert_tokens_to_ids(self, token):
        return self.vocabulary.index(token)

    def decode(self, ids):
        return " ".join(self.convert_ids_to_tokens(ids))

    def __call__(self, text, **_):
        offsets = []
        for word in text.split():
            start = text.index(word, offsets[-1][1] if offsets else 0)
            offsets.append((start, start + len(word)))
        return {"input_ids": self.encode(text), "offset_mapping": offsets}


class Associations(nn.Module):
    """This language model favours "French" after "Paris", and "food" after "cook"."""

    def __init__(self):
        super().__init__()
        index = Words.vocabulary.index
        links = torch.zeros(len(Words.vocabulary), len(Words.vocabulary))
        links[index("Paris"), index("French")] = 3
        links[index("cook"), index("food")] = 2
        self.links = nn.Parameter(links)
        self.n_calls = 0
        self.eval()

    def forward(self, input_ids, **_):
        self.n_calls += 1
        return SimpleNamespace(logits=self.links[input_ids].cumsum(1))
