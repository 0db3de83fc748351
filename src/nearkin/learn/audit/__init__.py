"""Auditing a data set: label errors, outliers, duplicates and the value of each row."""

from nearkin.learn.audit.dataset import Audit, audit_dataset, run_audit

__all__ = ["Audit", "audit_dataset", "run_audit"]
