# `formulas.R NAME DATA.csv`: print R's estimates for one analysis of formulas.py, as JSON.
# Coefficients are in Quivers' order, and scales have its names.
arguments <- commandArgs(trailingOnly = TRUE)
d <- read.csv(arguments[2], stringsAsFactors = TRUE)

report <- function(estimates, errors, scales) {
  listed <- function(x) paste0("[", paste(sprintf("%.10g", x), collapse = ", "), "]")
  named <- paste0('"', names(scales), '": ', sapply(scales, listed), collapse = ", ", recycle0 = TRUE)
  cat(sprintf('{"estimates": %s, "errors": %s, "scales": {%s}}\n', listed(estimates), listed(errors), named))
}
errors_of <- function(fit) sqrt(diag(as.matrix(vcov(fit))))

mixed <- function(formula, family = NULL) {
  fit <- if (is.null(family)) {
    lme4::lmer(formula, d, control = lme4::lmerControl(calc.derivs = FALSE))
  } else {
    lme4::glmer(formula, d, family, control = lme4::glmerControl("bobyqa", calc.derivs = FALSE))
  }
  scales <- lapply(lme4::VarCorr(fit), attr, "stddev")
  # lme4 calls the groups of a/b "b:a".
  groups <- sapply(strsplit(names(scales), ":"), function(parts) paste(rev(parts), collapse = "_"))
  names(scales) <- paste0("by_", groups, ".sd")
  if (is.null(family)) scales$sigma <- sigma(fit)
  report(lme4::fixef(fit), errors_of(fit), scales)
}

switch(arguments[1],
  sleepstudy = mixed(Reaction ~ Days + (Days | Subject)),
  cbpp = mixed(cbind(incidence, size - incidence) ~ factor(period) + (1 | herd), binomial),
  VerbAgg = mixed(r2 ~ Anger + Gender + btype + situ + (1 | id) + (1 | item), binomial),
  InstEval = mixed(y ~ service + (1 | s) + (1 | d) + (1 | dept)),
  grouseticks = mixed(TICKS ~ factor(YEAR) + HEIGHT + (1 | LOCATION / BROOD) + (1 | INDEX), poisson),
  BCG = {
    fit <- metafor::rma(log_ratio ~ Latitude, sei = error, data = d)
    report(coef(fit), errors_of(fit), list(by_Study.sd = sqrt(fit$tau2)))
  },
  lung = {
    fit <- survival::survreg(survival::Surv(time, status) ~ age + factor(sex) + ph.ecog, d)
    # Its intercept is for the Weibull's scale, and that of brms for the mean.
    report(coef(fit) + c(lgamma(1 + fit$scale), 0, 0, 0), errors_of(fit)[1:4], list(shape = 1 / fit$scale))
  },
  mcycle = {
    fit <- mgcv::gam(accel ~ s(times, k = 20, bs = "ps"), data = d, method = "REML")
    curve <- predict(fit, se.fit = TRUE)
    report(curve$fit, curve$se.fit, list(sigma = sqrt(fit$sig2)))
  },
  quine = {
    fit <- mgcv::gam(Days ~ Eth * Age + Sex + Lrn, mgcv::nb(), d, method = "REML")
    report(coef(fit), errors_of(fit), list(shape = fit$family$getTheta(TRUE)))
  },
  WVS = {
    fit <- MASS::polr(factor(opinion) ~ gender + religion + degree + country + age, d, Hess = TRUE)
    report(c(fit$zeta, coef(fit)), errors_of(fit)[c(names(fit$zeta), names(coef(fit)))], list())
  }
)
