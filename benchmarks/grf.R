# `Rscript grf.R FILE` prints a causal forest's average effect, its standard error and its seconds.
data <- read.csv(commandArgs(trailingOnly = TRUE))
controls <- as.matrix(data[setdiff(names(data), c("y", "d"))])
invisible(loadNamespace("grf"))
spent <- system.time({
  forest <- grf::causal_forest(controls, data$y, data$d, num.threads = 1, seed = 1)
  effect <- suppressWarnings(grf::average_treatment_effect(forest))
})
cat(sprintf("%.17g", c(effect, spent[["user.self"]] + spent[["sys.self"]])))
