# Answers requests, one line of JSON each, with what R makes of a case. See oracle.py for the other end.
library(splines)
source(file.path(dirname(sub("--file=", "", grep("--file=", commandArgs(), value = TRUE))), "columns.R"))
options(useFancyQuotes = FALSE, width = 10000)
icuSetCollate(locale = "en_US")

# ---- Tables, to and from JSON ----

as_table <- function(columns) {
  list2DF(lapply(columns, function(column) {
    cells <- unlist(lapply(column$values, function(cell) if (is.null(cell)) NA else cell))
    switch(column$kind,
      numbers = as.numeric(cells), logical = as.logical(cells), text = as.character(cells), date = as.Date(cells),
      factor(cells, unlist(column$levels), ordered = column$kind == "ordered"))
  }))
}

as_columns <- function(table) {
  lapply(Filter(function(x) is.atomic(x) && NCOL(x) == 1, as.list(table)), function(x) {
    kind <- if (is.ordered(x)) "ordered" else if (is.factor(x)) "factor" else if (inherits(x, "Date")) "date" else
      if (is.character(x)) "text" else if (is.logical(x)) "logical" else "numbers"
    cells <- if (kind %in% c("numbers", "logical")) as.vector(unclass(x)) else as.character(x)
    list(kind = kind, levels = I(as.character(levels(x))), values = I(cells))
  })
}

# ---- The safe equivalents of what transreg does differently. Each notes when it changes anything. ----

notes <- character()
note <- function(difference) notes <<- union(notes, difference)
FROM_PRESENT <- "state is learned from the values that are not missing"
FACTORS <- c("factor", "as.factor", "ordered", "as.ordered", "addNA", "droplevels", "C", "relevel", "interaction")
AGGREGATES <- c("mean", "median", "sd", "var", "mad", "min", "max", "range", "sum", "quantile", "IQR")

# The call with everything that it takes from the data written into it, at any depth.
freeze <- function(call, data) {
  if (!is.call(call)) return(call)
  name <- sub(".*::", "", deparse1(call[[1]]))
  for (k in seq_along(call)[-1]) if (is.call(call[[k]])) call[k] <- list(freeze(call[[k]], data))
  if (name %in% AGGREGATES) {
    if (anyNA(eval(call[[2]], data)) && is.null(call$na.rm)) note(FROM_PRESENT)
    call$na.rm <- TRUE
  }
  if (name %in% c(AGGREGATES, "length", "levels", "weighted.mean")) return(unname(eval(call, data)))
  if (name %in% c("poly", "polym")) return(freeze_poly(call, data))
  if (name == "scale") call <- match.call(scale, call)
  if (name %in% c("ns", "bs", "scale")) return(makepredictcall(eval(call, data), call))
  if (name == "cut") return(freeze_cut(match.call(cut.default, call), data))
  if (name %in% FACTORS) return(freeze_factor(call, data))
  call
}

freeze_poly <- function(call, data) {
  call <- match.call(poly, call, expand.dots = FALSE)
  given <- c(call$x, call$...)
  by_row <- vapply(given, function(one) length(eval(one, data)) > 1, NA)
  degree <- if (all(by_row)) c(call$degree, 1)[[1]] else given[!by_row][[1]]
  bound <- as.call(c(quote(cbind), given[by_row]))
  x <- eval(bound, data)
  if (ncol(x) == 1) bound <- call("as.vector", bound)
  if (isTRUE(eval(call$raw))) return(call("poly", bound, degree = degree, raw = TRUE))
  if (anyNA(x)) note(FROM_PRESENT)
  coefs <- apply(x, 2, function(column) attr(poly(column[is.finite(column)], eval(degree)), "coefs"))
  call("poly", bound, degree = degree, coefs = if (ncol(x) == 1) coefs[[1]] else coefs)
}

freeze_cut <- function(call, data) {
  count <- eval(call$breaks, data)
  if (!is.numeric(count) || length(count) > 1) return(call)
  ends <- range(eval(call$x, data), na.rm = TRUE)
  if (!isFALSE(call$labels)) call$labels <- levels(eval(call, data))
  margin <- diff(ends) / 1000
  call$breaks <- seq(ends[1], ends[2], length.out = count + 1) + c(-margin, rep(0, count - 1), margin)
  call
}

# New rows are coded in the company of the old ones, and so get the same levels or an error.
freeze_factor <- function(call, data) {
  old <- data[intersect(all.vars(call), names(data))]
  known <- levels(as.factor(eval(call, old)))
  among_old <- function(...) {
    both <- eval(call, rbind(old, setNames(list2DF(list(...)), names(old))))
    stopifnot("a new level" = identical(levels(as.factor(both)), known))
    both[-seq_len(nrow(old))]
  }
  as.call(c(among_old, lapply(names(old), as.name)))
}

# R's own lose their orthogonal order from 23 levels on. These are orthogonalised one degree at a time.
contr.stepwise <- function(n, ...) {
  own <- contr.poly(n, ...)
  if (nrow(own) < 23 || ncol(own) == nrow(own)) return(own)
  note("polynomial contrasts of 23 or more levels are exact")
  basis <- cbind(1 / sqrt(nrow(own)), own)
  for (k in 3:ncol(basis)) {
    column <- qr.resid(qr(basis[, 1:(k - 1)]), basis[, 2] * basis[, k - 1])
    basis[, k] <- column / sqrt(sum(column^2))
  }
  basis[, -1]
}

columns_for <- function(model, new) {
  predictors <- delete.response(terms(model))
  frame <- model.frame(predictors, new, na.action = na.pass, xlev = model$xlevels)
  model.matrix(predictors, frame, contrasts.arg = model$contrasts)
}

# Which new rows break a relation that holds among the fitted rows' columns.
undetermined <- function(model, new) {
  old <- model.matrix(model)[if (is.null(model$weights)) TRUE else model$weights > 0, , drop = FALSE]
  breaks_relation(columns_for(model, new), old, !is.na(coef(model)))
}

breaks_relation <- function(x, old, kept) {
  relation <- qr.coef(qr(old[, kept, drop = FALSE], tol = 0), old[, !kept, drop = FALSE])
  gap <- abs(x[, !kept, drop = FALSE] - x[, kept, drop = FALSE] %*% relation)
  size <- colSums(abs(old[, kept, drop = FALSE]) %*% abs(relation)) / nrow(old)
  rowSums(gap > 1e-8 * rep(size, each = nrow(x))) > 0
}

is_nested <- function(small, large) {
  offset <- function(model) if (is.null(model$offset)) 0 else model$offset
  root <- sqrt(if (is.null(large$weights)) 1 else large$weights)
  inner <- root * cbind(model.matrix(small), offset(small) - offset(large))
  all(colSums(qr.resid(qr(root * model.matrix(large), tol = 1e-11), inner)^2) <= 1e-14 * colSums(inner^2))
}

# The terms, with each variable computed safely. `jitter` moves every number by about that share of itself.
careful_terms <- function(formula, data, jitter) {
  others <- setdiff(names(data), all.vars(formula[[2]]))
  if ("." %in% all.vars(formula) && any(others %in% all.names(formula[[2]]))) {
    note("a dot keeps a column that is named like a function on the left")
    formula[[3]] <- terms(formula[-2], data = data[others])[[2]]
  }
  model <- withCallingHandlers(terms(formula, data = data), warning = function(warning) {
    note("a dot does not reorder the variables of an interaction")  # R warns that it should not happen
  })
  if (length(notes) && "." %in% all.vars(formula)) model <- terms(formula(model))
  variables <- as.list(attr(model, "variables"))[-1]
  in_terms <- if (length(attr(model, "factors"))) which(rowSums(attr(model, "factors")) > 0)
  nudge <- function(x, k) if (is.numeric(x) || k == 1) x * (1 + jitter * sin(k * 1000 + seq_along(x)^2)) else x
  attr(model, "predvars") <- as.call(c(quote(list), lapply(seq_along(variables), function(k) {
    if (k %in% c(1, in_terms, attr(model, "offset"))) {
      frozen <- freeze(variables[[k]], data)
      return(if (is.character(eval(frozen, data))) freeze_factor(frozen, data) else as.call(list(nudge, frozen, k)))
    }
    note("a removed variable plays no part")
    bquote(numeric(length(.(as.name(names(data)[1])))))
  })))
  model
}

# The rank and residuals of the fit to all the columns that R would make, were each interaction in turn written first.
in_any_order <- function(model) {
  frame <- model.frame(model)
  used <- attr(terms(model), "factors") > 0
  renamed <- setNames(frame[seq_len(nrow(used))], paste0("v", seq_len(nrow(used))))
  labels <- apply(used, 2, function(term) paste(names(renamed)[term], collapse = ":"))
  x <- do.call(cbind, lapply(c(0, which(colSums(used) > 1)), function(first) {
    model.matrix(reformulate(c(labels[first], labels), intercept = attr(terms(model), "intercept") > 0), renamed)
  }))
  w <- model.weights(frame)
  fit <- lm(model.response(frame) ~ 0 + x, weights = w, offset = model.offset(frame))
  fit$residuals[w == 0] <- NA  # they may depend on which columns are aliased
  numbers(c(fit$rank, fit$residuals), NULL)
}

# ---- Fitting and observing ----

fit <- function(text, request, data) {
  formula <- as.formula(text, globalenv())
  if (request$careful) formula <- careful_terms(formula, data, request$jitter)
  call <- call("lm", quote(formula), quote(data), na.action = paste0("na.", request$na_action))
  for (role in intersect(c("weights", "subset", "offset"), names(request))) {
    argument <- str2lang(request[[role]])
    call[role] <- list(if (request$careful) freeze(argument, data) else argument)
  }
  coded <- if (text == request$formula) request$contrasts
  if (request$careful && length(coded)) {
    used <- attr(formula, "factors")
    coded <- coded[!names(coded) %in% if (length(used)) rownames(used)[!rowSums(used)] else all.vars(formula)]
  }
  call$contrasts <- if (length(coded)) lapply(coded, function(x) if (is.list(x)) do.call(rbind, lapply(x, unlist)) else x)
  eval(call)
}

attempt <- function(value) tryCatch(value, error = function(error) list(error = conditionMessage(error)))
numbers <- function(x, labels = rownames(x)) list(labels = I(as.character(labels)), values = unname(as.matrix(x)))
printed <- function(x, width = 10000) {
  options(width = width)
  on.exit(options(width = 10000))
  list(text = paste(capture.output(print(x)), collapse = "\n"))
}

predictions <- function(model, request, interval) {
  new <- as_table(request$new)
  weights <- 1
  if (request$careful && interval == "prediction" && !is.null(model$weights)) {
    note("new rows have their own weights")
    weights <- eval(model$call$weights, new)
    stopifnot(length(weights) == nrow(new))
  }
  if (request$careful && !model$rank) {
    note("a model with no coefficients predicts one row for each")
    return(NULL)
  }
  if (request$careful) {  # R would refuse a level that is new in a row that is NaN anyway
    complete <- complete.cases(model.frame(delete.response(terms(model)), new, na.action = na.pass))
    if (!any(complete)) return(NULL)
    new <- new[ifelse(complete, seq_along(complete), which.max(complete)), ]
  }
  result <- predict(model, new, interval = interval, level = request$level, weights = weights, se.fit = TRUE,
                    rankdeficient = "simple")
  values <- cbind(result$fit, result$se.fit)
  if (request$careful && anyNA(coef(model)) && length(unknown <- which(undetermined(model, new)))) {
    note("a prediction that the fit cannot determine is NaN")
    values[unknown, ] <- NA
  }
  if (request$careful) values[!complete | !is.finite(values[, 1]) | is.na(weights), ] <- NA
  numbers(values, NULL)
}

compared <- function(small, large, careful) {
  table <- anova(small, large)
  if (careful && !is_nested(small, large) && !is_nested(large, small)) {
    note("models that are not nested have no F test")
    table[c("F", "Pr(>F)")] <- NA
    attr(table, "unprinted") <- TRUE
  }
  table
}

observe_gam <- function(request, data) {
  family <- do.call(request$family, list(link = request$link))
  call <- as.call(list(mgcv::gam, as.formula(request$formula), family, quote(data), method = "REML"))
  for (role in intersect(c("weights", "subset"), names(request))) call[[role]] <- str2lang(request[[role]])
  model <- eval(call)
  table <- summary(model)$s.table
  prediction <- predict(model, as_table(request$new), se.fit = TRUE)
  columns <- list(fit = prediction$fit, se = prediction$se.fit, labels = rownames(table), edf = table[, 1],
                  ref_df = table[, 2], p_value = table[, 4])
  c(lapply(columns, function(x) I(as.vector(x))), reml = unname(model$gcv.ubre))
}

observe_mixed <- function(request, data) {
  control <- lme4::lmerControl("bobyqa", optCtrl = list(rhoend = 1e-9))
  call <- as.call(list(quote(lme4::lmer), as.formula(request$formula), quote(data), REML = !isFALSE(request$reml), control = control))
  for (role in intersect(c("weights", "subset"), names(request))) call[[role]] <- str2lang(request[[role]])
  model <- suppressMessages(lmerTest::as_lmerModLmerTest(eval(call)))
  table <- coef(summary(model))
  columns <- list(estimate = table[, 1], se = table[, 2], df = table[, 3], fitted = fitted(model))
  c(lapply(columns, function(x) I(as.vector(x))), criterion = -2 * c(logLik(model)), singular = lme4::isSingular(model, 0.01))
}

observe <- function(request) {
  data <- as_table(request$data)
  if (isTRUE(request$mixed)) {
    options(contrasts = c("contr.treatment", "contr.poly"))
    return(attempt(observe_mixed(request, data)))
  }
  if (isTRUE(request$gam)) return(attempt(observe_gam(request, data)))
  options(contrasts = c("contr.treatment", if (request$careful) "contr.stepwise" else "contr.poly"))
  model <- attempt(fit(request$formula, request, data))
  if (inherits(model, "mlm")) return(list(coefficients = list(error = "several responses")))
  if (!inherits(model, "lm")) return(list(coefficients = model))
  if (request$any_order) return(attempt(in_any_order(model)))
  if (!is.null(request$labels)) return(attempt(by_columns(model, request, data)))
  table <- attempt(summary(model))
  if (request$careful && inherits(table, "summary.lm")) {  # where few are listed, one that is noise is shown as 0
    table$residuals[abs(table$residuals) < 1e-9 * max(abs(table$residuals))] <- 0
  }
  terms <- attempt(anova(model))
  both <- attempt(compared(fit(request$smaller, request, data), model, request$careful))
  show <- function(x, how) if (is.null(x[["error"]])) attempt(how(x)) else x
  w <- if (is.null(model$weights)) 1 else model$weights
  confidence <- attempt(predictions(model, request, "confidence"))
  list(
    coefficients = numbers(coef(model), names(coef(model))),
    residuals = numbers(residuals(model), NULL),
    measures = show(table, function(s) numbers(c(nobs(model), df.residual(model), s$sigma, s$r.squared, s$adj.r.squared), NULL)),
    likelihood = attempt(numbers(c(logLik(model), AIC(model), BIC(model)), NULL)),
    tests = show(table, function(s) numbers(coef(s))),
    intervals = attempt(numbers(confint(model, level = request$level))),
    anova = show(terms, numbers),
    nested = show(both, function(x) numbers(x, NULL)),
    printed_model = attempt(printed(model, 80)),
    printed_summary = show(table, printed),
    printed_anova = show(terms, printed),
    printed_nested = if (is.null(attr(both, "unprinted"))) show(both, printed),
    confidence = confidence,
    new_fit = if (!is.null(confidence)) show(confidence, function(x) numbers(x$values[, 1], NULL)),
    prediction = attempt(predictions(model, request, "prediction")),
    rank = model$rank,
    finite = all(is.finite(model.matrix(model))),
    perfect = sum(w * model$residuals^2) <= 1e-22 * sum(w * model.response(model.frame(model))^2)
  )
}

answer <- function(request) {
  if (!is.null(request$export)) return(attempt(as_columns(as.data.frame(eval(str2lang(request$export))))))
  notes <<- warnings <- character()
  seen <- withCallingHandlers(observe(request), warning = function(warning) {
    warnings <<- union(warnings, conditionMessage(warning))
    invokeRestart("muffleWarning")
  })
  c(Filter(Negate(is.null), seen), list(notes = I(notes), warnings = I(warnings)))
}

input <- file("stdin", "r", encoding = "UTF-8")
while (length(line <- readLines(input, 1))) {
  reply <- answer(jsonlite::parse_json(line))
  writeLines(jsonlite::toJSON(reply, auto_unbox = TRUE, digits = I(17), na = "null"))
  flush(stdout())
}
