"""Stop strings, for text in which `<num>` stands before each number."""

from typing import Any

from torch import Tensor
from transformers import StoppingCriteria


class WithoutNum(StoppingCriteria):
    """Shows a `StopStringCriteria` the latest tokens without the `<num>` among them, which would break a match."""

    def __init__(self, criterion: Any, num_token_id: int) -> None:
        self.criterion, self.num_token_id = criterion, num_token_id

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        ids = input_ids[:, -2 * self.criterion.maximum_token_len :]
        is_text = ids != self.num_token_id
        return self.criterion(ids.gather(1, is_text.long().argsort(dim=1, stable=True)), scores) & is_text[:, -1]
