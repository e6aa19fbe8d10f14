# Writes the bundled CSV files. From the top of the repository: Rscript transreg/datasets/export.R
data(Fatalities, PSID1976, package = "AER")
Fatalities$year <- as.integer(as.character(Fatalities$year))
frames <- list(
  airquality = airquality, cars = cars, iris = iris, mpg = as.data.frame(ggplot2::mpg),
  Fatalities = Fatalities[c("state", "year", "fatal", "pop", "beertax", "unemp", "income")],
  mtcars = mtcars, PSID1976 = PSID1976[c("participation", "hours", "youngkids", "age", "education", "experience")],
  ToothGrowth = ToothGrowth, trees = trees, warpbreaks = warpbreaks
)
for (name in names(frames)) {
  path <- file.path("transreg", "datasets", paste0(name, ".csv"))
  write.csv(frames[[name]], path, row.names = name == "mtcars", quote = FALSE, na = "")
}
