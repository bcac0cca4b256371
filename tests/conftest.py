import os

from hypothesis import HealthCheck, settings

# Set before any test imports TensorFlow or a cloud library, and inherited by subprocesses.
os.environ.update(
    NO_GCE_CHECK="true",
    AWS_EC2_METADATA_DISABLED="true",
    TF_CPP_MIN_LOG_LEVEL="3",
    TF_USE_LEGACY_KERAS="1",
)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
