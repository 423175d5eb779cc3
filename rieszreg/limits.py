"""The stated limits of size that several parts of the package share."""

MIN_ROWS = 10
MIN_ARM = 5  # rows
MIN_ARM_CLUSTERS = 3
MAX_ARMS = 50
MAX_NUMERIC_ARMS = 10  # a treatment with more numeric values is continuous
MAX_FOLDS = 100
MIN_DEFAULT_CLUSTERS = 10  # levels of a fixed effect, for errors to be clustered by it unasked
SMALL_LEVEL = 30  # a level with fewer rows cannot have a treatment effect of its own
MAX_DENSE_COLUMNS = 1_500  # in a ridge fit, whose cost is their cube
