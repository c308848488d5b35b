"""What tests share: tables of cases, generators, and independent truth."""
