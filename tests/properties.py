"""The settings of the property tests: few examples from fixed seeds, or many from fresh ones."""

from hypothesis import HealthCheck, settings

QUICK_PROFILE = "seeded"
_USUAL_EXAMPLES = 100

settings.register_profile(
    QUICK_PROFILE,
    max_examples=_USUAL_EXAMPLES,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long",
    settings.get_profile(QUICK_PROFILE),
    max_examples=10 * _USUAL_EXAMPLES,
    derandomize=False,
    print_blob=True,
)


def examples(count):
    """Settings for a test that tries `count` examples, and more in proportion under the long profile."""
    return settings(max_examples=count * settings.default.max_examples // _USUAL_EXAMPLES)
