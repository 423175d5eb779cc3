# The worker for R's methods: `Rscript peer_fits.R METHOD FILE...`. Both run at their defaults.

threads <- as.integer(Sys.getenv("OMP_NUM_THREADS", "1"))

# Each returns the estimate and its standard error.
fits <- list(
  grf = function(x, y, d) {
    forest <- grf::causal_forest(x, y, d, num.threads = threads, seed = 1)
    grf::average_treatment_effect(forest)
  },
  hdm = function(x, y, d) {
    result <- hdm::rlassoATE(x, d, y)
    c(result$te, result$se)
  }
)

peak_megabytes <- function() {
  status <- "/proc/self/status"
  if (!file.exists(status)) {
    return(NaN)
  }
  as.numeric(gsub("\\D", "", grep("^VmHWM", readLines(status), value = TRUE))) / 1024
}

arguments <- commandArgs(trailingOnly = TRUE)
fit <- fits[[arguments[1]]]
set.seed(1)
for (file in arguments[-1]) {
  data <- read.csv(file)
  controls <- as.matrix(data[setdiff(names(data), c("y", "d"))])
  start <- Sys.time()
  result <- suppressWarnings(fit(controls, data$y, data$d))
  seconds <- as.numeric(Sys.time() - start, units = "secs")
  interval <- result[[1]] + c(0, -1, 1) * qnorm(0.975) * result[[2]]
  interval[is.na(interval)] <- NaN # Python reads NaN, but not NA
  cat("fit", sprintf("%.17g", c(interval, seconds, peak_megabytes())), "\n")
  flush(stdout())
}
