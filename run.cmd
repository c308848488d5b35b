@echo off
rem Find a Python 3 for run.py. The probe rejects Python 2, and the stand-in that Windows puts on the path.
setlocal
if not defined PYTHON call :probe python
if not defined PYTHON call :probe py
if not defined PYTHON call :probe python3
if not defined PYTHON goto missing
set "PYTHON=%PYTHON:"=%"
call "%PYTHON%" "%~dp0run.py" %*
exit /b %errorlevel%

:probe
call %1 -c "import venv" > nul 2>&1
if %errorlevel% equ 0 set PYTHON=%1
exit /b

:missing
echo Python 3 was not found. Install it, or set PYTHON to its path. 1>&2
exit /b 1
