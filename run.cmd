@echo off
rem Find a Python 3 for run.py. The probe rejects Python 2, and the stand-in that Windows puts on the path.
setlocal
set FOUND=
if defined PYTHON call :probe "%PYTHON%"
if not defined PYTHON call :probe python
if not defined PYTHON call :probe py
if not defined PYTHON call :probe python3
if not defined FOUND goto missing
%FOUND% "%~dp0run.py" %*
exit /b %errorlevel%

:probe
if defined FOUND exit /b
call %1 -c "import venv" > nul 2>&1
if %errorlevel% equ 0 set FOUND=%1
exit /b

:missing
echo Python 3 was not found. Install it, or set PYTHON to its path. 1>&2
exit /b 1
