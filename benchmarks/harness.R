# Runs one job for harness.py, by the same rules as its Python contenders.
directory <- commandArgs(TRUE)[1]
job <- jsonlite::fromJSON(file.path(directory, "job.json"), simplifyVector = FALSE)
for (package in c("splines", unlist(job$packages))) {
  if (!suppressMessages(require(package, character.only = TRUE, quietly = TRUE))) quit()
}
d <- list()
for (i in seq_along(job$columns)) {
  column <- job$columns[[i]]
  values <- readBin(file.path(directory, i - 1), "double", job$rows)
  values[is.nan(values)] <- NA
  levels <- unlist(column$levels)
  if (length(levels)) values <- if (column$factor) factor(levels[values], levels) else levels[values]
  d[[column$name]] <- values
}
d <- as.data.frame(d)
get_peak_megabytes <- function() as.numeric(gsub("\\D", "", grep("VmHWM", readLines("/proc/self/status"), value = TRUE))) / 1024

invisible(eval(parse(text = job$setup)))
timed <- parse(text = job$timed)
invisible(gc())
cat("5", file = "/proc/self/clear_refs")
.before <- get_peak_megabytes()
.times <- c()
should_repeat <- function(times) {
  is_incomplete <- length(times) < job$min_run_count || sum(times[-1]) < job$min_repeat_seconds
  is_incomplete && times[1] < job$max_first_seconds && sum(times[-1]) < job$max_repeat_seconds
}
while (!length(.times) || should_repeat(.times)) {
  result <- NULL
  .start <- Sys.time()
  result <- suppressMessages(suppressWarnings(eval(timed)))
  .times <- c(.times, as.numeric(Sys.time()) - as.numeric(.start))
}
measurement <- list(seconds = min(.times), megabytes = get_peak_megabytes() - .before, answer = I(as.numeric(eval(parse(text = job$answer)))))
writeLines(jsonlite::toJSON(measurement, auto_unbox = TRUE, digits = I(17), na = "null"), file.path(directory, "result.json"))
