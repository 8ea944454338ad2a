import pytest

from gradtight._torch.patching import Patch


class Base:
    @classmethod
    def apply(cls):
        return "original"


def test_what_was_inherited_is_inherited_again_after_an_error():
    class Child(Base):
        pass

    with pytest.raises(KeyError), Patch(Child, "apply", lambda: "ours"):
        assert Child.apply() == "ours"
        raise KeyError
    assert "apply" not in vars(Child)


def test_another_librarys_patch_is_kept_whether_it_came_before_or_since():
    owner = Base()
    owner.apply = before = lambda: "before"
    with Patch(owner, "apply", lambda: "ours"):
        pass
    assert owner.apply is before
    with Patch(owner, "apply", lambda: "ours"):
        owner.apply = since = lambda: "since"
    assert owner.apply is since
