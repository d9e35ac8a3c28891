"""Operations: stages built from algorithms and storage."""
