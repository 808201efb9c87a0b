"""Names for the tensors of a model, in .nau text."""

import re

from nautilus.lang.ir.identifiers import Identifiers


class Names(Identifiers):
    def capital(self, wish: str) -> str:
        """In the manner of the language's tensors: `log_softmax` becomes `LogSoftmax`."""
        words = re.findall(r"[A-Za-z0-9]+", wish)
        joined = "".join(f"_{w}" if w[0].isdigit() else w[0].upper() + w[1:] for w in words).lstrip("_")
        return self.fresh(joined if joined[:1].isalpha() else f"T{joined}")
