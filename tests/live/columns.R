# Fits to a matrix of columns that R makes under transreg's labels: where R's own coding would lose one, and for
# generalised models, absorbed factors and averaged effects. Sourced by oracle.R.

# A function from a model frame to the columns. Each term takes the widest coding whose names are all in `labels`.
columns_named <- function(terms, frame, labels, contrasts) {
  coded <- function(frame, term, full) {
    trial <- delete.response(terms)
    attr(trial, "intercept") <- 1L
    attr(trial, "factors")[attr(trial, "factors")[, term] > 0, term] <- 1L + full
    x <- model.matrix(trial, frame, contrasts.arg = contrasts)
    x[, attr(x, "assign") == term, drop = FALSE]
  }
  chosen <- lapply(seq_along(attr(terms, "term.labels")), function(term) {
    codings <- asplit(as.matrix(expand.grid(rep(list(0:1), sum(attr(terms, "factors")[, term] > 0)))), 1)
    names <- lapply(codings, function(full) colnames(coded(frame, term, full)))
    codings[[which.max(vapply(names, function(own) length(own) * all(own %in% labels), 0))]]
  })
  function(frame) {
    constant <- matrix(1, nrow(frame), "(Intercept)" %in% labels, dimnames = list(NULL, intersect("(Intercept)", labels)))
    do.call(cbind, c(list(constant), Map(coded, list(frame), seq_along(chosen), chosen)))
  }
}

# By singular values: the kept columns are independent, and each other one is a combination of earlier kept ones.
is_a_basis <- function(x, kept) {
  x <- sweep(x, 2, pmax(sqrt(colSums(x^2)), 1e-300), "/")
  least <- function(columns) if (length(columns) > nrow(x)) 0 else min(svd(x[, columns, drop = FALSE], 0, 0)$d)
  least(which(kept)) > 1e-14 && all(vapply(which(!kept), function(j) least(c(which(kept[1:j]), j)) < 1e-11, NA))
}

by_columns <- function(model, request, data) {
  frame <- model.frame(model)
  columns <- columns_named(terms(model), frame, unlist(request$labels), model$contrasts)
  used <- data[rownames(frame), , drop = FALSE]
  groups <- lapply(request$absorbed, function(name) interaction(used[strsplit(name, ":")[[1]]], drop = TRUE))
  dummies <- do.call(cbind, c(list(matrix(0, nrow(frame), 0)), lapply(groups, function(g) diag(nlevels(g))[g, , drop = FALSE])))
  x <- cbind(dummies, columns(frame))
  own <- ncol(dummies) + seq_len(ncol(x) - ncol(dummies))
  y <- as.numeric(model.response(frame))
  w <- if (is.null(model$weights)) rep(1, nrow(x)) else model$weights
  offset <- if (is.null(model$offset)) numeric(nrow(x)) else c(model$offset)
  kept <- !is.na(lm.wfit(x, y, w)$coefficients)
  if (!is.null(request$kept) && is_a_basis(sqrt(w) * x, trial <- replace(kept, own, unlist(request$kept)))) kept <- trial
  family <- get(c(request$family, "gaussian")[1])(c(request$link, "identity")[1])
  again <- function(start) {
    glm(y ~ 0 + x[, kept, drop = FALSE], family, weights = w, offset = offset, start = start, epsilon = 1e-15, maxit = 200)
  }
  fit <- again(coef(again(NULL)))  # twice, so that the weights are those of the estimate
  spread <- function(values) replace(rep(NA, ncol(x)), kept, values)

  # The linear predictor of other rows with its columns, which are NA where the fit cannot determine it.
  at <- function(rows) {
    rows <- rows[complete.cases(model.frame(delete.response(terms(model)), rows, na.action = na.pass)), , drop = FALSE]
    frame <- model.frame(delete.response(terms(model)), rows, na.action = na.pass, xlev = model$xlevels)
    new <- columns(frame)
    if (!all(kept)) new[which(breaks_relation(new, x[w > 0, , drop = FALSE], kept)), ] <- NA
    own_offset <- rowSums(cbind(numeric(nrow(new)), model.offset(frame), eval(model$call$offset, rows)))
    list(x = new[, kept, drop = FALSE], eta = c(new[, kept, drop = FALSE] %*% coef(fit)) + own_offset)
  }
  error <- function(gradient) {
    root <- backsolve(fit$qr$qr, t(gradient), fit$rank, transpose = TRUE)
    sqrt(colSums(root^2) * summary(fit)$dispersion)
  }
  average <- function(changed) {
    found <- at(changed[w > 0, , drop = FALSE])
    whole <- if (length(found$eta) == sum(w > 0)) 1 else NA  # a changed row may have left the range of cut()
    whole * c(mean(family$linkinv(found$eta)), colMeans(family$mu.eta(found$eta) * found$x))
  }
  estimate <- function(found) numbers(cbind(found[1], error(rbind(found[-1]))), NULL)
  score <- (sqrt(fit$weights) * fit$residuals)[fit$weights > 0]
  result <- list(
    coefficients = numbers(spread(coef(fit))[own], colnames(x)[own]),
    errors = numbers(spread(sqrt(diag(vcov(fit))))[own], NULL),
    fit = numbers(c(nobs(fit), df.residual(fit), deviance(fit)), NULL),
    fitted = numbers(fitted(fit)[w > 0], NULL),
    settled = is.null(request$family) || !fit$boundary && sum(qr.qty(fit$qr, score)[seq_len(fit$rank)]^2) <= 1e-15 * sum(score^2),
    perfect = is.finite(fit$null.deviance) && deviance(fit) <= 1e-14 * fit$null.deviance
  )
  if (length(groups)) return(result)
  c(result, list(
    predicted = attempt(with(at(as_table(request$new)), numbers(cbind(eta, error(x))[is.finite(eta), , drop = FALSE], NULL))),
    average = attempt(estimate(average(used))),
    comparison = if (!is.null(request$moved)) {
      attempt(estimate(average(replace(used, request$moved, used[[request$moved]] + 0.01)) - average(used)))
    }
  ))
}
