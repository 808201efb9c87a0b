"""Texts in which `$` marks the cursor."""

import pytest

from nautilus.lsp.checks import check_unit
from nautilus.lsp.document import Version


@pytest.fixture
def cursor():
    """Gives the outline of a text, the offset of its `$`, and the compiler's stages of the def there."""

    def at(marked):
        version, offset = Version(marked.replace("$", ""), "test.nau"), marked.index("$")
        item = version.outline.item_at(offset)
        return version.outline, offset, check_unit(version.unit_of(item), version.text).stages if item else {}

    return at
